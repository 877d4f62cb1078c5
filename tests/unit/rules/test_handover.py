"""Both sides of a planned change of primary."""

from dataclasses import replace

import pytest

from agent.rules.control import ControlView
from agent.rules.handover import (
    Candidate,
    check_takeover,
    has_shutdown_checkpoint,
    ranked_candidates,
    wait_for_outcome,
    wal_to_fill,
    why_lease_is_not_shared,
    why_not_candidate,
)
from agent.rules.intent import Handover, Intent
from agent.rules.lease import LeaseView
from agent.wire.errors import Refusal
from agent.wire.peer import Reservation, TakeOverRequest
from agent.wire.status import Phase, Role
from tests.harness.reports import primary, replica
from tests.harness.tables import table
from tests.harness.views import NAMES_ME, observed, refusal_code, under_lease

REQUEST = TakeOverRequest(id="1.b", candidate="b", report=primary("a", 101), timeline=2)
CANDIDATE = Candidate("b", Phase.RUNNING, "7", 1)


@table(
    ("other", "words"),
    {
        "a named member need not be a candidate": (replica("b", is_candidate=False), None),
        "another cluster": (replica("b", system_id="8"), "this cluster's data"),
        "about to be stopped": (replica("c"), "being deleted"),
        "unfit": (replica("b", is_fenced=True), "fenced"),
    },
)
def test_whom_a_caller_may_name(other, words):
    why = why_not_candidate(primary("a"), other, under_lease(observed(), terminating="c"))
    assert words in why if words else why is None


def test_a_streaming_replica_is_preferred_since_it_can_get_the_shutdown_checkpoint():
    answers = [
        replica("b", 300),
        replica("c", 100, is_streaming=True),
        replica("d", 200, is_streaming=True),
        replica("e", 900),
    ]
    control = under_lease(observed(), pods="abcde", terminating="e")
    assert [other.name for other in ranked_candidates(primary("a"), answers, [], control)] == ["d", "c", "b"]


def test_with_no_candidate_the_refusal_says_why_of_each_member():
    answers = [replica("b", is_candidate=False), replica("c", is_fenced=True)]
    with pytest.raises(Refusal, match="b: PGPOD_CANDIDATE is false; c: it is fenced; d is silent") as raised:
        ranked_candidates(primary("a"), answers, ["d is silent"], NAMES_ME)
    assert raised.value.code == "no_candidate"
    with pytest.raises(Refusal, match="there is no other member"):
        ranked_candidates(primary("a"), [], [], NAMES_ME)


@table(
    ("me", "intent", "code"),
    {
        "a running replica": ({}, {}, None),
        "the old primary may have resumed": ({}, {"revoked": ("1.b",)}, "timeline_changed"),
        "the number is another's": ({}, {"reserved": Reservation(timeline=2, by="c")}, "timeline_changed"),
        "the number is its own": ({}, {"reserved": Reservation(timeline=2, by="b")}, None),
        "no replica": ({}, {"role": Role.PRIMARY}, "not_ready"),
        "down": ({"is_running": False}, {}, "not_ready"),
        "fenced": ({}, {"is_fenced": True}, "not_ready"),
        "its data is about to go": ({}, {"reinit": "discard"}, "not_ready"),
        "an election is under way": ({"has_voted": True}, {}, "not_ready"),
        "another cluster": ({"system_id": "8"}, {}, "timeline_changed"),
        "another timeline": ({"timeline": 2}, {}, "timeline_changed"),
    },
)
def test_whether_the_candidate_takes_over(me, intent, code):
    assert (
        refusal_code(check_takeover, REQUEST, replace(CANDIDATE, **me), Intent(**{"role": Role.REPLICA} | intent))
        == code
    )


def test_the_candidate_must_replay_strictly_past_the_start_of_the_shutdown_checkpoint():
    assert not has_shutdown_checkpoint(REQUEST, 100) and has_shutdown_checkpoint(REQUEST, 101)


def test_force_is_advised_only_where_it_can_settle_a_handover():
    handover = Handover(id="1.b", name="b", address="b:8000")
    alone, leased = wait_for_outcome(handover, NAMES_ME), wait_for_outcome(handover, under_lease(observed()))
    assert "--force" in alone.reason and alone.phase is Phase.WAITING_FOR_PEERS
    assert "--force" not in leased.reason and leased.phase is Phase.WAITING_FOR_CONTROL_PLANE


@pytest.mark.parametrize("used", [0, 1 << 20, 12 << 20])
@pytest.mark.parametrize("rate", [0, 4 << 20])
def test_a_segment_is_filled_up_to_what_clients_still_need(used, rate):
    segment = 16 << 20
    left = segment - used - wal_to_fill(5 * segment + used, segment, rate)
    assert rate / 2 < left < rate / 2 + (512 << 10)


def test_a_segment_that_is_nearly_full_or_fills_quickly_by_itself_is_left_alone():
    assert wal_to_fill((16 << 20) - 4096, 16 << 20, 0) == wal_to_fill(0, 16 << 20, 100 << 20) == 0


def test_a_handover_needs_the_lease_on_both_sides_or_on_neither():
    with_lease = ControlView(lease=LeaseView("a_v", None))
    assert "`pgpod pause`" in why_lease_is_not_shared(replica("z", has_lease=False), with_lease)
    assert "`pgpod demote b:8000`" in why_lease_is_not_shared(replica("b", has_lease=True), ControlView())
    assert why_lease_is_not_shared(replica("b", has_lease=True), with_lease) is None
    # The first release does not say.
    assert why_lease_is_not_shared(replica("b"), ControlView()) is None
