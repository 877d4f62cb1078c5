import random

import pytest

from agent.rules import shared
from agent.wire.errors import Refusal
from agent.wire.shared import Pause, RecordedChange, RoleChange, SharedState
from tests.harness.reports import replica

EMPTY = SharedState(system_id="7")


def change(timeline, former_promotion=None, name="b", cause="why", **fields):
    made = RoleChange(
        time="2026-01-01T00:00:00.000000Z",
        kind="failover",
        to=name,
        timeline=timeline,
        lsn="0/100",
        cause=cause,
        **fields,
    )
    return RecordedChange(change=made, former_promotion=former_promotion)


def changed_at_random(chance, state):
    number = chance.randrange(200)
    return chance.choice(
        (
            lambda: shared.paused(state, chance.choice((None, 5.0, 9.0))),
            lambda: shared.resumed(state),
            lambda: shared.with_forgotten(state, f"m{number % 5}", "m:8000", is_forgotten=chance.random() < 0.5),
            lambda: shared.with_change(state, f"{number:03}", change(number)),
            lambda: shared.with_wal_end(state, f"{number:03}", chance.randrange(1, 999)),
        )
    )()


@pytest.mark.parametrize("seed", range(20))
def test_copies_become_equal_in_whatever_order_they_meet(seed):
    chance, copies = random.Random(seed), [EMPTY] * 3
    for _ in range(500):
        one, other = chance.sample(range(3), 2)
        copies[one] = (
            shared.merge(copies[one], copies[other])
            if chance.random() < 0.1
            else changed_at_random(chance, copies[one])
        )
    a, b, c = copies
    merged = shared.merge(shared.merge(a, b), c)
    assert merged == shared.merge(c, shared.merge(b, a)) == shared.merge(merged, a) == shared.merge(b, merged)


def test_the_largest_state_fits_in_one_call():
    state, name = EMPTY, "n" * 60
    for number in range(200):
        key = f"{number:016x}-12345678"
        state = shared.with_change(state, key, change(number, key, name, "x" * shared.LONGEST_CAUSE, former=name))
        state = shared.with_wal_end(state, key, 1 << 60)
        state = shared.with_forgotten(state, f"{name}{number}", f"{'h' * 253}:8000", is_forgotten=True)
    assert len(state.model_dump_json()) < 56 << 10 and shared.history(state)[0].timeline == 199


def test_another_clusters_state_is_neither_merged_nor_kept():
    foreign = shared.paused(SharedState(system_id="8"), None)
    assert shared.merge(EMPTY, foreign) == EMPTY == shared.for_cluster(foreign, "7")
    assert shared.merge(SharedState(), foreign) == foreign == shared.for_cluster(foreign, None)


def test_what_a_later_release_adds_is_passed_on():
    assert shared.merge(EMPTY, SharedState(system_id="7", later=1)).model_dump()["later"] == 1


def test_a_resume_outranks_the_pause_that_it_knew_of_and_not_one_that_it_did_not():
    paused = shared.paused(EMPTY, None)
    assert not shared.merge(paused, shared.resumed(paused)).pause.is_paused
    assert shared.merge(shared.resumed(EMPTY), paused).pause.is_paused


@pytest.mark.parametrize(("until", "holds"), [(None, True), (11, True), (10, False)])
def test_a_pause_ends_at_its_time(until, holds):
    assert shared.is_paused(Pause(is_paused=True, until=until), 10) == holds


def test_a_member_that_came_back_is_no_longer_forgotten():
    forgotten = shared.with_forgotten(EMPTY, "c", "c:8000", is_forgotten=True)
    assert shared.forgotten_members(forgotten) == {"c": "c:8000"}
    assert not shared.forgotten_members(
        shared.merge(forgotten, shared.with_forgotten(forgotten, "c", "c:8000", is_forgotten=False))
    )


@pytest.mark.parametrize(("end", "lost"), [(None, None), (0x100, 0), (0x180, 0x80), (0x80, None)])
def test_the_loss_is_known_once_the_former_primary_has_found_its_end(end, lost):
    state = shared.with_change(EMPTY, "2", change(2, former_promotion="1"))
    assert shared.history(shared.with_wal_end(state, "1", end) if end else state)[0].lost_bytes == lost


def test_a_member_of_the_first_release_is_named():
    shared.check_all_share_state([replica("b", shared_digest="x")], "pausing")
    with pytest.raises(Refusal, match="c runs a release that knows nothing of pausing"):
        shared.check_all_share_state([replica("b", shared_digest="x"), replica("c")], "pausing")
