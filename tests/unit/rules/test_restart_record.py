"""Copies of the record of restarts become equal, whatever happened to each."""

from hypothesis import given
from hypothesis import strategies as st

from agent.rules import restart_record as record
from agent.rules.shared import merge
from agent.wire.restart import RestartEnd, RestartPlan
from agent.wire.shared import SharedState
from tests.harness.seeded import seeded


def changed(state, name, deed, number):
    if not (plan := record.under_way(state)):
        return record.with_plan(state, RestartPlan(id=f"{name}{number}", serial=0, started_at="", asked=name))
    if deed in ("succeed", "fail"):
        return record.with_end(state, plan.id, RestartEnd(error=name if deed == "fail" else None))
    return record.with_mark(state, plan.id, name, has_turn=deed == "claim", restarted_in=1 if deed == "done" else None)


@seeded
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([*"abc", "claim", "done", "succeed", "fail"]))))
def test_merging_gives_the_same_in_any_order_and_when_repeated(deeds):
    copies = dict.fromkeys("abc", SharedState(system_id="7"))
    for number, (name, deed) in enumerate(deeds):
        own = copies[name]
        copies[name] = merge(own, copies[deed]) if deed in copies else changed(own, name, deed, number)
    a, b, c = copies.values()
    whole = merge(merge(a, b), c)
    assert whole == merge(merge(c, a), b) == merge(b, merge(c, a)) == merge(whole, a)
    assert sum(record.as_operation(whole, plan).state == "running" for plan in whole.restarts.values()) <= 1
