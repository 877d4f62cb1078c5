"""Reads custom queries as CloudNativePG and postgres_exporter write them, with no I/O."""

import operator
import re
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from agent.metrics.page import PREFIX, Family, Kind

# The pattern matches only trailing blanks. If two neighbours could match the same blanks, the time would be
# exponential.
_COMPARISON = re.compile(r"(?:(>=|<=|==|!=|[><=!])\s*)?v?([0-9]{1,9}(?:\.[0-9]{1,9}){0,2})(?:\.[x*]){0,2}(?:\s+|\Z)")
_LONGEST_RANGE = 200
_LONGEST_NAME = 200
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_OPERATORS |= dict.fromkeys(("", "=", "=="), operator.eq) | dict.fromkeys(("!", "!="), operator.ne)


def version_matches(wanted: str, version: str) -> bool:
    """Whether PostgreSQL's version is in a range such as `>=14.0.0 <17.0.0 || 18.x`. An empty range matches all."""
    have = [*map(int, re.findall(r"[0-9]+", re.split(r"[^0-9.]", version)[0])), 0, 0]
    if len(wanted) > _LONGEST_RANGE:
        raise ValueError(f"a version range has at most {_LONGEST_RANGE} characters; shorten it")
    matches = []
    for alternative in wanted.split("||") if wanted.strip() else ():
        if not re.fullmatch(f"(?:{_COMPARISON.pattern})+", alternative.strip()):
            raise ValueError(f"{wanted!r} is not a version range such as '>=14.0.0 <17.0.0'")
        holds = True
        for sign, digits in _COMPARISON.findall(alternative):
            limit = [int(part) for part in digits.split(".")]
            holds &= _OPERATORS[sign](have[: len(limit)], limit)
        matches.append(holds)
    return any(matches) or not matches


def _version_range(text: str) -> str:
    version_matches(text, "0")
    return text


def _plain_name(text: str) -> str:
    if len(text) > _LONGEST_NAME:
        raise ValueError(f"a name has at most {_LONGEST_NAME} characters; shorten it")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text) or text.startswith("__"):
        raise ValueError(f"{text!r} cannot be part of a Prometheus name; use letters, digits and underscores")
    return text


VersionRange = Annotated[str, AfterValidator(_version_range)]
ColumnUsage = Literal["DISCARD", "LABEL", "COUNTER", "GAUGE", "MAPPEDMETRIC", "DURATION", "HISTOGRAM"]


class _Entry(BaseModel):
    """Unknown keys are ignored, as CloudNativePG and postgres_exporter ignore them."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a mapping")
        return {key: value for key, value in given.items() if value is not None}


class Column(_Entry):
    usage: Annotated[ColumnUsage, BeforeValidator(lambda usage: usage.upper() if isinstance(usage, str) else usage)]
    name: str = ""
    description: str = ""
    metric_mapping: dict[str, float] = Field(default_factory=dict)
    pg_version: VersionRange = ""


class Query(_Entry):
    name: Annotated[str, AfterValidator(_plain_name)]
    query: str = Field(min_length=1)
    metrics: list[dict[str, Column]] = Field(min_length=1, fail_fast=True)
    predicate_query: str = ""
    primary: bool = False
    master: bool = False
    """This means "only on the primary" to CloudNativePG, and "only in one database" to postgres_exporter.

    So the query also runs on replicas, and is skipped there if it cannot work in recovery.
    """
    cache_seconds: float = Field(0, ge=0, allow_inf_nan=False)
    runonserver: VersionRange = ""
    target_databases: Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)] = []

    @model_validator(mode="after")
    def _check_names(self) -> "Query":
        used = [(key, column) for entry in self.metrics for key, column in entry.items() if column.usage != "DISCARD"]
        names = [_plain_name(column.name or key) for key, column in used]
        if twice := next((name for name, count in Counter(names).items() if count > 1), None):
            raise ValueError(f"the column {twice} is listed twice; keep one")
        if "le" in names and any(column.usage == "HISTOGRAM" for _, column in used):
            raise ValueError("a histogram cannot have a column named le; rename it")
        return self

    def columns(self, version: str) -> dict[str, Column]:
        return {
            key: column
            for entry in self.metrics
            for key, column in entry.items()
            if column.usage != "DISCARD" and version_matches(column.pg_version, version)
        }

    def families(self, version: str) -> dict[str, Family]:
        """The metric that each column of values becomes."""
        columns = self.columns(version)
        labels = tuple(column.name or key for key, column in columns.items() if column.usage == "LABEL")
        families = {}
        for key, column in columns.items():
            if column.usage != "LABEL":
                unit = "_milliseconds" if column.usage == "DURATION" else ""
                name = f"{PREFIX}{self.name}_{column.name or key}{unit}"
                help = column.description or f"The column {key} of the query {self.name}."
                families[key] = Family(name, _kind(column, name), help, labels)
        return families


def _kind(column: Column, name: str) -> Kind:
    """Returns `unknown` if the name contradicts the type by Prometheus' rules.

    Dashboards depend on the name, so it stays.
    """
    if column.usage == "HISTOGRAM":
        return "histogram"
    if name.endswith(("_count", "_sum", "_bucket")) or name.endswith("_total") != (column.usage == "COUNTER"):
        return "unknown"
    return "counter" if column.usage == "COUNTER" else "gauge"


def parse_query(key: str, entry: Any) -> Query:
    """Raises ValueError, with a message that names the field."""
    if not isinstance(entry, dict):
        raise ValueError("expected a mapping with query and metrics")
    try:
        return Query.model_validate(entry | {"name": entry.get("name") or key})
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(part for part in first["loc"] if isinstance(part, str))
        message = "is missing" if first["type"] == "missing" else first["msg"].removeprefix("Value error, ")
        raise ValueError(f"{place}: {message}" if place else message) from None
