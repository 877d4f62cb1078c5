"""Files of custom queries, and what their rows become."""

import json
import math
import textwrap
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from agent.metrics.queries import QueryFiles, check_queries
from agent.metrics.query_file import Query, parse_query, version_matches
from agent.metrics.query_rows import page_of
from agent.settings.load import SettingsSource
from agent.wire.errors import ConfigError, OperationalError
from tests.harness.seeded import seeded

ORDERS = """\
orders:
  query: SELECT region, count(*) AS waiting FROM orders GROUP BY 1
  master: true
  an_option_of_a_later_release: 1
  metrics:
    - region: {usage: "LABEL", description: The region}
    - waiting: {usage: gauge, description: }
"""


def query(**usages):
    columns = {name: {"usage": usage} if isinstance(usage, str) else usage for name, usage in usages.items()}
    return parse_query("q", {"query": "SELECT", "metrics": [{name: column} for name, column in columns.items()]})


def samples(query, *rows):
    text = page_of(query, "16.4", rows).render().decode()
    return [sample[:3] for family in text_string_to_metric_families(text) for sample in family.samples]


@pytest.mark.parametrize(
    ("wanted", "matching"),
    [
        ("", "14.9 16.0 16.4 17beta1 18.1"),
        (">=16.0.0", "16.0 16.4 17beta1 18.1"),
        ("<17.0.0", "14.9 16.0 16.4"),
        ("> 16.0.0 <18.0.0", "16.4 17beta1"),
        ("16.x || 14.9.0", "14.9 16.0 16.4"),
        ("<=16.x", "14.9 16.0 16.4"),
        ("!=16.4.0 >=16", "16.0 17beta1 18.1"),
    ],
)
def test_version_ranges(wanted, matching):
    versions = ["14.9", "16.0", "16.4", "17beta1", "18.1"]
    assert [version for version in versions if version_matches(wanted, version)] == matching.split()


@pytest.mark.parametrize("saved", [ORDERS.encode("utf-8-sig"), ORDERS.replace("\n", "\r\n").encode("utf-16")])
def test_a_file_as_windows_saves_it_and_a_configmap_read_alike(tmp_path, saved):
    (tmp_path / "plain").write_bytes(saved)
    (tmp_path / "manifest").write_text(f"kind: ConfigMap\ndata:\n  queries: |\n{textwrap.indent(ORDERS, '    ')}")
    plain, manifest = (QueryFiles([tmp_path / name]).load() for name in ("plain", "manifest"))
    assert plain == manifest
    assert plain.queries["orders"].families("16")["waiting"].name == "pgpod_orders_waiting"


def test_a_directory_is_followed_and_a_spoilt_file_keeps_its_queries(tmp_path):
    files = QueryFiles([tmp_path])
    (tmp_path / "..data").mkdir()
    (tmp_path / "a").write_text(ORDERS)
    assert list(files.load().queries) == ["orders"]
    (tmp_path / "a").write_text("orders: [")
    (tmp_path / "b").write_text(ORDERS.replace("orders:", "more:"))
    assert list(files.load().queries) == ["orders", "more"]
    assert "not YAML" in files.errors[0]
    (tmp_path / "a").unlink()
    assert (list(files.load().queries), files.errors) == (["more"], [])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("bad: SELECT 1", "query and metrics"),
        ("bad: {query: x}", "metrics: is missing"),
        ("bad: {query: x, metrics: [a: {usage: GAGE}]}", "metrics.a.usage"),
        ("bad: {query: x, metrics: [a-b: {usage: GAUGE}]}", "'a-b'"),
        ("bad: {query: x, metrics: [a: {usage: GAUGE}, a: {usage: LABEL}]}", "twice"),
        ("bad: {query: x, metrics: [a: {usage: GAUGE}], runonserver: new}", "version range"),
    ],
)
def test_a_bad_entry_is_named_and_spoils_no_other(tmp_path, entry, words):
    (tmp_path / "queries").write_text(ORDERS + entry)
    [problem] = check_queries(SettingsSource({"PGPOD_QUERIES": str(tmp_path)}).load_each())
    assert "custom query bad" in problem and words in problem
    assert list(QueryFiles([tmp_path]).load().queries) == ["orders"]


def test_a_missing_file_is_a_bad_setting(tmp_path):
    with pytest.raises(ConfigError, match=r"PGPOD_QUERIES.*gone\.yaml.*check the path"):
        check_queries(SettingsSource({"PGPOD_QUERIES": str(tmp_path / "gone.yaml")}).load_each())


@pytest.mark.parametrize(
    ("usage", "value", "name", "number"),
    [
        ("GAUGE", Decimal("1.5"), "pgpod_q_v", 1.5),
        ("GAUGE", True, "pgpod_q_v", 1),
        ("GAUGE", "12", "pgpod_q_v", 12),
        ("GAUGE", datetime(1970, 1, 2, tzinfo=UTC), "pgpod_q_v", 86400),
        ("GAUGE", timedelta(minutes=1), "pgpod_q_v", 60),
        ("COUNTER", 7, "pgpod_q_v", 7),
        ({"usage": "COUNTER", "name": "seen_total"}, 7, "pgpod_q_seen_total", 7),
        ("DURATION", "1m30s", "pgpod_q_v_milliseconds", 90_000),
        ({"usage": "MAPPEDMETRIC", "metric_mapping": {"on": "1", "off": "0"}}, "off", "pgpod_q_v", 0),
    ],
)
def test_values_are_converted(usage, value, name, number):
    assert samples(query(v=usage, other="DISCARD"), {"v": value, "other": "x"}) == [(name, {}, number)]


def test_null_is_not_a_number_and_a_column_of_another_version_is_left_out():
    [(_, _, value)] = samples(query(v="GAUGE", w={"usage": "GAUGE", "pg_version": "<16"}), {"v": None, "w": 1})
    assert math.isnan(value)


def test_a_histogram_takes_four_columns():
    row = {"h": [1, 5], "h_bucket": [2, 3], "h_sum": 17.0, "h_count": 4}
    found = samples(query(h="HISTOGRAM"), row)
    assert [(labels.get("le"), value) for _, labels, value in found] == [
        ("1.0", 2),
        ("5.0", 3),
        ("+Inf", 4),
        (None, 17),
        (None, 4),
    ]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"k": "a", "v": 1}, {"k": "a", "v": 2}], "tells them apart"),
        ([{"k": "a", "v": "many"}], "cast it"),
        ([{"v": 1}], "no column k"),
        ([{"k": "a", "count": 1}], "AS"),
    ],
)
def test_rows_that_would_spoil_a_scrape_are_refused(rows, words):
    with pytest.raises(OperationalError, match=words):
        samples(query(k="LABEL", v="GAUGE"), *rows)


@seeded
@given(st.text(st.characters(codec="utf-8"), min_size=1) | st.text('\\"\n{}=, n#', min_size=1))
def test_a_label_stays_text(text):
    assert samples(query(k="LABEL", v="GAUGE"), {"k": text, "v": 1}) == [("pgpod_q_v", {"k": text}, 1)]


WORDS = st.sampled_from([*Query.model_fields, "usage", "GAUGE", "LABEL", "pg_version", ">=1", "kind", "1"])
DOCUMENTS = st.recursive(
    WORDS | st.text(max_size=5) | st.none(), lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner)
)


@seeded
@given(DOCUMENTS)
def test_any_entry_is_taken_or_refused(tmp_path, entry):
    (tmp_path / "queries").write_text(json.dumps({"q": entry}))
    files = QueryFiles([tmp_path])
    loaded = files.load()
    assert len(loaded.queries) + len(loaded.refused) + len(files.errors) == 1
