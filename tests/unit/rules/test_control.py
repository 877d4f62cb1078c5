"""What follows from a control plane's view."""

from agent.rules.control import StartDecision
from tests.harness.views import MISSING, NAMES_ME, observed, operator, record, under_lease


def test_a_reserved_timeline_outlives_the_deletion_of_the_lease():
    assert under_lease(MISSING, last_record=record(reserved=4)).reserved_timeline == 4
    assert under_lease(MISSING).reserved_timeline == NAMES_ME.reserved_timeline == 0


def test_only_kubernetes_can_tell_that_a_member_is_leaving():
    view = under_lease(observed(), pods="ab", terminating="b")
    assert [view.is_leaving(name) for name in "abc"] == [False, True, True]
    assert not NAMES_ME.is_leaving("c") and not operator().is_leaving("c")


def test_nothing_starts_before_the_first_decision():
    assert not StartDecision().may_start and StartDecision().reason
