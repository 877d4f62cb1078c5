"""Whose turn it is in a restart of the cluster."""

import pytest

from agent.rules.restart import GRACE_SECONDS, Hold, Survey, Turn, check_start, decide, why_not_automatic
from agent.rules.shared import check_all_share_state
from agent.wire.errors import Code, Refusal
from agent.wire.restart import Mark, RestartEnd, RestartPlan, RestartState
from tests.harness.reports import primary, replica

DONE = Mark(restarts=((0, 1),))


def plan(**changes):
    return RestartPlan(id="x", serial=1, started_at="", asked="a", **changes)


def state(name, running=100, configured=100, replayed=100, synchronous=0, **changes):
    fields = {
        "report": primary(name, synchronous_in_force=synchronous) if name == "p" else replica(name),
        "is_well": True,
        "confirming": ("a", "b"),
        "pending": ("limit",) if running != configured else (),
        "running_limits": {"limit": running},
        "configured_limits": {"limit": configured},
        "replayed_limits": {"limit": replayed},
    }
    return RestartState(**fields | changes)


def survey(*states, **silent):
    return Survey({one.name: one for one in states}, silent)


@pytest.mark.parametrize(("configured", "first"), [(100, "a"), (200, "a"), (50, "p")])
def test_the_primary_goes_first_only_to_lower_a_limit(configured, first):
    assert decide(plan(), survey(*(state(name, 100, configured) for name in "pba")), {}) == Turn(first)


def test_a_replica_restarts_for_a_lower_limit_once_it_has_replayed_it():
    pending = plan(pending_only=True)
    assert "replayed" in decide(pending, survey(state("p", 50, 50), state("a", 100, 50)), {}).reason
    assert decide(pending, survey(state("p", 50, 50), state("a", 100, 50, replayed=50)), {}) == Turn("a")


@pytest.mark.parametrize(("primarys", "is_delayed"), [(100, False), (50, True)])
def test_a_replica_that_cannot_go_lower_is_named_and_not_restarted(primarys, is_delayed):
    members = survey(state("p", primarys, primarys), state("a", 100, 50, is_delayed=is_delayed))
    assert list(decide(plan(pending_only=True), members, {}).skipped) == ["a"]


def test_nobody_goes_during_anothers_turn_or_a_change_of_roles_or_without_a_primary():
    assert isinstance(decide(plan(marks={"b": Mark(has_turn=True)}), survey(*map(state, "pab")), {}), Hold)
    assert isinstance(decide(plan(), survey(state("p", is_changing_roles=True), state("a")), {}), Hold)
    assert isinstance(decide(plan(), survey(state("a")), {}), Hold)


def test_a_silent_member_is_waited_for_unless_it_was_away_at_the_start():
    members = survey(state("p"), state("a"), b=True)
    assert isinstance(decide(plan(), members, {"b": 1}), Hold)
    assert decide(plan(), members, {"b": GRACE_SECONDS}) == decide(plan(absent=("b",)), members, {}) == Turn("a")


def test_a_setting_that_restarts_do_not_apply_ends_it():
    marks = {"p": Mark(restarts=DONE.restarts * 3)}
    assert decide(plan(marks=marks), survey(state("p", pending=("stuck",))), {}).is_fault_of_settings


def test_the_quorum_counts_only_for_members_that_are_to_restart():
    members = survey(state("p", synchronous=1, pending=("shared_buffers",)), state("a"), b=True)
    check_start(plan(pending_only=True), members)
    with pytest.raises(Refusal, match="b does not answer") as refusal:
        check_start(plan(), members)
    assert refusal.value.code is Code.NO_QUORUM


def test_the_automatic_restart_needs_every_member_and_only_the_pending_values_equal():
    edited = state("p", pending=("x",), parameters={"x": "1", "y": "1"})
    assert not why_not_automatic(survey(edited, state("a", parameters={"x": "1"})), None, is_paused=False)
    assert "differ in x" in why_not_automatic(survey(edited, state("a")), None, is_paused=False)
    assert "a does not answer" in why_not_automatic(survey(edited, a=True), None, is_paused=False)
    assert not why_not_automatic(survey(edited), plan(end=RestartEnd(error="no primary")), is_paused=False)


def test_a_member_of_the_first_release_is_named():
    with pytest.raises(Refusal, match="b runs a release"):
        check_all_share_state([replica("a", shared_digest="1"), replica("b")], "restarting the cluster")
