"""Which member may start an operation under a key."""

import pytest

from agent.rules.keys import Turn, best_found, check_same_request, decide_turn, signature_of
from agent.wire.errors import Refusal
from agent.wire.keys import KeyedOperation, KeyReply
from agent.wire.operations import Operation, PromoteRequest, Request, State


def found_on(member, state=State.SUCCEEDED):
    operation = Operation(id=member, kind="promote", state=state, started_at="", steps=[])
    return KeyedOperation(operation=operation, member=member, signature='{"force":false}')


@pytest.mark.parametrize(("deciding", "turn"), [("", Turn.START), ("c", Turn.ASK_AGAIN), ("ac", Turn.GIVE_WAY)])
def test_the_lowest_name_goes_first_but_not_beside_a_rival(deciding, turn):
    others = [KeyReply(name=name, is_deciding=name in deciding) for name in "ac"]
    assert decide_turn(KeyReply(name="b", is_deciding=True), others) is turn


def test_a_claim_counts_only_while_its_member_cannot_be_asked():
    witness = KeyReply(name="c", claimants=("a", "b"))
    assert decide_turn(KeyReply(name="b"), [witness, KeyReply(name="a")]) is Turn.START
    with pytest.raises(Refusal, match="reached a, which does not answer"):
        decide_turn(KeyReply(name="b"), [witness])


def test_a_success_counts_over_the_record_of_a_member_that_lost_track():
    replies = [KeyReply(name="a", found=found_on("a", State.FAILED)), KeyReply(name="b", found=found_on("b"))]
    assert best_found([KeyReply(name="c"), *replies]).member == "b"


def test_a_repeat_must_match_in_all_but_its_guards():
    repeat = PromoteRequest(member="a", forward=True, expected_timeline=3)
    assert signature_of(repeat) == '{"force":false}'
    check_same_request(found_on("a"), "promote", repeat, must_be_on="a")
    others = [("promote", repeat, "b"), ("promote", PromoteRequest(force=True), None), ("fence", Request(), None)]
    for kind, request, member in others:
        with pytest.raises(Refusal, match="another promote, on a"):
            check_same_request(found_on("a"), kind, request, must_be_on=member)
