"""The warning that members disagree on a setting that safety depends on."""

from agent.cluster.replication.synchronous import differing_settings
from tests.harness.reports import replica


def test_only_a_candidate_that_reports_another_value_is_named():
    others = [
        replica("b", safety_settings={"X": "1"}),
        replica("c"),
        replica("d", safety_settings={"X": "2"}, is_candidate=False),
    ]
    [warning] = differing_settings({"X": "0"}, others)
    assert "X is 0 on this member, but 1 on b;" in warning.message
