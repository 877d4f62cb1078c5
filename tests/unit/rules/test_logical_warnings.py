import pytest

from agent.rules import logical_warnings as say
from tests.harness.reports import logical_slot, replica

SLOT, COPY = logical_slot("orders"), logical_slot("orders", is_synced=True)
STALE = logical_slot("orders", is_stale=True)


def copying(name, *slots, **changes):
    return replica(name, **{"logical_slots": slots, "copies_logical_slots": True, "is_streaming": True} | changes)


def test_a_slot_that_every_candidate_has_causes_no_warning():
    assert not list(say.at_risk([SLOT], [copying("b", COPY)], (), is_on=True))
    assert not list(say.of_switchover("a", [SLOT], copying("b", COPY), [copying("b", COPY), copying("c")]))


@pytest.mark.parametrize(
    ("slot", "candidate", "unawaited", "is_on", "words"),
    [
        (SLOT, copying("b", COPY), (), False, "set PGPOD_LOGICAL_SLOTS=failover"),
        (logical_slot("orders", is_failover=False), copying("b"), (), True, "without the option failover"),
        (SLOT, replica("b"), (), True, "b runs an older release"),
        (SLOT, copying("b", is_streaming=False), (), True, "b is not streaming"),
        (SLOT, copying("b", STALE), (), True, "b has a stale slot"),
        (SLOT, copying("b"), (), True, "b has no usable copy"),
        (SLOT, copying("b", COPY), ("c",), True, "without waiting for c"),
        (logical_slot("orders", is_invalid=True), copying("b"), (), True, "invalidated"),
    ],
)
def test_a_slot_at_risk_is_named_with_the_cause(slot, candidate, unawaited, is_on, words):
    [warning] = say.at_risk([slot], [candidate], unawaited, is_on=is_on)
    assert "slot orders" in warning.message and words in warning.message


def test_a_slot_is_at_risk_while_no_candidate_answers():
    [warning] = say.at_risk([SLOT], [], (), is_on=True)
    assert "no candidate answers" in warning.message


def test_a_switchover_names_what_it_leaves_behind_and_every_stale_slot():
    b, c = copying("b", STALE, logical_slot("old", is_stale=True)), copying("c", STALE)
    lost, on_c, on_b = say.of_switchover("a", [SLOT], b, [b, c])
    assert lost.code == "logical_slot_lost" and "b has only a stale slot" in lost.message
    assert on_c.code == on_b.code == "logical_slot_stale"
    assert "orders on the replica c" in on_c.message and "old was stale on b" in on_b.message


def test_a_stale_copy_that_postgresql_will_not_drop_gets_other_advice():
    assert "pg_drop_replication_slot('orders')" in say.stale_copy(SLOT, "b").message
    assert "delete pg_replslot/orders" in say.stale_copy(COPY, "b").message
