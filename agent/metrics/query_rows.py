"""Turns the rows of a custom query into samples, converting values as CloudNativePG and postgres_exporter do."""

import math
from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from agent.metrics.page import Page
from agent.metrics.query_file import Column, Query
from agent.settings.values import parse_duration
from agent.wire.errors import OperationalError

MOST_SAMPLES = 100_000
MOST_SAMPLE_CHARACTERS = 16 << 20


def page_of(query: Query, version: str, rows: Iterable[Mapping[str, Any]]) -> Page:
    """Converts all rows or raises `OperationalError`.

    A duplicate series would make Prometheus drop samples at random.
    """
    page = Page()
    columns, families = query.columns(version), query.families(version)
    label_columns = [key for key in columns if key not in families]
    seen = set()
    samples = characters = 0
    for row in rows:
        if missing := [key for key in label_columns if key not in row]:
            raise OperationalError(f"it gives no column {missing[0]}; select it, or take it out of metrics")
        if not row.keys() & families.keys():
            raise OperationalError(f"it gives none of the columns {', '.join(families)}; name them with AS")
        labels = tuple(_label(row[key]) for key in label_columns)
        if labels in seen:
            raise OperationalError(
                f"two rows have the labels {labels}; add a LABEL column that tells them apart, "
                "such as current_database()"
            )
        seen.add(labels)
        label_characters = sum(map(len, (*labels, *next(iter(families.values())).labels)))
        for key, family in families.items():
            # Each sample repeats all of the labels, so a small result can make a large page.
            count = len(row[key]) + 3 if isinstance(row.get(key), list) else 1
            samples += count
            characters += count * (len(family.name) + label_characters)
            if samples > MOST_SAMPLES or characters > MOST_SAMPLE_CHARACTERS:
                raise OperationalError(f"it makes over {MOST_SAMPLES:,} samples or 16 MiB of them; select less")
            try:
                if key in row and family.kind == "histogram":
                    page.add_histogram(family, _buckets(key, row), _number(row[f"{key}_sum"]), labels)
                elif key in row:
                    page.add(family, _value(columns[key], row[key]), labels)
            except KeyError as error:
                raise OperationalError(f"the histogram {key} needs the column {error.args[0]}; select it") from None
            except (TypeError, ValueError, OverflowError):
                raise OperationalError(
                    f"the column {key} does not hold a {columns[key].usage}; cast it to a number"
                ) from None
    return page


def _buckets(key: str, row: Mapping[str, Any]) -> list[tuple[float, float]]:
    buckets = dict(zip(map(float, row[key]), map(float, row[f"{key}_bucket"]), strict=True))
    return sorted((buckets | {math.inf: float(row[f"{key}_count"])}).items())


def _value(column: Column, value: Any) -> float | None:
    if column.usage == "MAPPEDMETRIC":
        return column.metric_mapping.get(_label(value))
    if column.usage == "DURATION" and isinstance(value, str):
        return None if value == "-1" else parse_duration(value) * 1000
    if column.usage == "DURATION" and isinstance(value, timedelta):
        return value.total_seconds() * 1000
    return _number(value)


def _number(value: Any) -> float:
    if value is None:
        return math.nan
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC).timestamp()
    return float(value)


def _label(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        return str(int(_number(value)))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return format(value, "f") if isinstance(value, Decimal) else str(value)
