import pytest

from agent.rules.witness import Proof, addressed_to, after_hearing, proof_by_witness
from agent.wire.peer import LastPrimary
from tests.harness.reports import blank, closed, primary, replica

RUNNING = primary("a", lock_id="here")
FINAL = primary("a", 10, lock_id="here", may_write=False, is_final=True, is_terminating=True, final_for=("b",))
STOPPED, CRASHED = closed(99, lock_id="here", is_final=True), closed(99, lock_id="here")


def witness(name="b", *heard):
    remembered = None
    for report in heard:
        remembered = after_hearing(remembered, report)
    return replica(name, last_primary=remembered)


def test_a_final_report_is_final_only_to_those_that_it_names():
    assert addressed_to(FINAL, "b").is_final
    assert not addressed_to(FINAL, "c").is_final and not addressed_to(FINAL, None).is_final
    assert addressed_to(replica("b"), "c").is_final


def test_a_final_report_is_remembered_through_the_restart_and_until_a_primary_runs_again():
    assert witness("b", RUNNING, FINAL, STOPPED).last_primary.final == (10, ("b",))
    assert witness("b", FINAL, RUNNING).last_primary == LastPrimary(lock_id="here", timeline=1)
    assert witness("b", primary("c", lock_id="there", timeline=2), FINAL).last_primary.lock_id == "there"


@pytest.mark.parametrize(
    ("me", "answers", "candidates", "proof"),
    [
        pytest.param(STOPPED, [witness("b", FINAL)], "bc", Proof.NOT_REPLACED_AND_WHOLE, id="a clean restart"),
        pytest.param(CRASHED, [witness("b", RUNNING)], "bc", Proof.NOT_REPLACED, id="a crash sends no final report"),
        pytest.param(STOPPED, [witness("b", RUNNING)], "bc", Proof.NONE, id="the witness missed the final report"),
        pytest.param(CRASHED, [witness("b", FINAL)], "bc", Proof.NONE, id="the volume is from before the stop"),
        pytest.param(
            STOPPED.model_copy(update={"replayed": 5}), [witness("b", FINAL)], "bc", Proof.NONE, id="or an earlier stop"
        ),
        pytest.param(closed(99, lock_id="copy"), [witness("b", RUNNING)], "bc", Proof.NONE, id="or is a copy"),
        pytest.param(
            STOPPED,
            [witness("b", FINAL.model_copy(update={"final_for": ("b", "c")}))],
            "bc",
            Proof.NONE,
            id="the silent one was told",
        ),
        pytest.param(CRASHED, [witness("b")], "bc", Proof.NONE, id="the witness has restarted"),
        pytest.param(CRASHED, [witness("b", RUNNING)], "bcd", Proof.NONE, id="two of four are no majority"),
        pytest.param(
            CRASHED, [witness("b", RUNNING), blank("c")], "bcd", Proof.NONE, id="a blank member counts for none"
        ),
        pytest.param(CRASHED, [witness("b", RUNNING)], "c", Proof.NONE, id="nor does one that is no candidate"),
    ],
)
def test_what_a_witness_proves(me, answers, candidates, proof):
    assert proof_by_witness(me, answers, list(candidates)) is proof
