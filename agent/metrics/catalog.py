"""Every built-in metric. The manual's table is made from this."""

from agent.metrics.page import PREFIX, Family, family
from agent.metrics.readings import READINGS
from agent.metrics.statistics import QUICK_VIEWS, SIZE_VIEWS

REQUESTS = family("http_requests_total", "Requests that the API answered.", "route", "method", "code")
REQUEST_DURATION = Family(f"{PREFIX}http_request_duration_seconds", "histogram", "How long they took.", ("route",))
OPERATIONS = family("operations_total", "Operations that ended.", "kind", "state")
OPERATION_DURATION = Family(f"{PREFIX}operation_duration_seconds", "histogram", "How long they took.", ("kind",))
COLLECTOR_SUCCESS = family("collector_success", "1 if PostgreSQL gave its statistics, or its sizes.", "collector")
QUERY_SUCCESS = family("query_success", "1 if the custom query is valid and ran; the log says why not.", "query")
QUERY_DURATION = family("query_duration_seconds", "How long its last run took.", "query")
QUERY_FILES_VALID = family("query_files_valid", "0 while a file of custom queries cannot be read.")


def agent_families() -> list[Family]:
    """Served whatever PostgreSQL is doing."""
    return [*(reading.family for reading in READINGS), REQUESTS, REQUEST_DURATION, OPERATIONS, OPERATION_DURATION]


def postgres_families() -> list[Family]:
    """Left out when PostgreSQL does not answer."""
    statistics = dict.fromkeys(column for view in (*QUICK_VIEWS, *SIZE_VIEWS) for _, column in view.columns)
    return [*statistics, COLLECTOR_SUCCESS, QUERY_SUCCESS, QUERY_DURATION, QUERY_FILES_VALID]


def built_in_families() -> list[Family]:
    return agent_families() + postgres_families()
