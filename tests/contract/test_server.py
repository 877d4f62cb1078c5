"""One server: its control file, its readiness, how it ends, and what is left on its disk."""

import pytest

from agent.postgres.control_file import ClusterState
from agent.postgres.session import SqlError, SqlTimeout
from agent.postgres.timelines import History
from agent.system import clock
from agent.wire.base import Model
from agent.wire.lsn import parse_lsn
from tests.contract.waiting import PATIENCE, throughout, until


async def test_a_primary_is_ready_from_its_start_until_it_is_told_to_stop(machines):
    a = await machines.add("a")
    postmaster, new = a.postmaster, a.control
    assert (new.state, new.timeline, new.min_recovery_point) == (ClusterState.SHUT_DOWN, 1, 0)
    assert not (a.data.is_empty() or a.data.is_standby() or a.data.has_backup_label() or a.data.is_moving())
    assert (a.data.history(1), a.data.newest_history_file()) == (History(1), 0)
    assert postmaster.process is None and not postmaster.is_alive
    with pytest.raises(SqlError):
        await a.database.sample()

    await a.launch()
    first_process = postmaster.process
    assert first_process and postmaster.is_alive
    await until(lambda: postmaster.is_ready, "it is ready")
    assert await postmaster.accepts_connections(PATIENCE)
    assert (a.control.state, a.control.checkpoint) == (ClusterState.IN_PRODUCTION, new.checkpoint)
    flushed = await a.write(1)

    postmaster.begin_stop()
    assert postmaster.is_stopping and postmaster.was_ready and not postmaster.is_ready
    assert not await a.commit(2)
    states_when_clean = []
    await a.stop(on_clean=lambda: states_when_clean.append(a.control.state))
    assert states_when_clean == [ClusterState.SHUT_DOWN]
    assert a.control.redo == a.control.checkpoint >= flushed
    assert postmaster.process is None and postmaster.is_stopping
    assert not await postmaster.accepts_connections(PATIENCE)
    end = await a.wal_end()
    assert end.position > end.last_record == a.control.checkpoint

    await a.start()
    assert postmaster.process is not first_process and not postmaster.is_stopping
    assert a.control.system_id == new.system_id
    assert await a.rows() == {1}


async def test_a_primarys_samples_and_checkpoints_follow_its_writes(machines):
    a = await machines.primary()
    before = await a.sample()
    assert (before.is_primary, before.timeline, before.senders, before.slots) == (True, 1, [], [])
    assert not (before.is_streaming or before.is_paused or before.synchronous_standby_names)
    assert before.position >= before.replayed > a.control.checkpoint

    await a.database.write_wal_record()
    await a.until(lambda sample: sample.replayed > before.position, "the record is flushed")
    flushed = await a.write(1)
    assert a.control.checkpoint < before.position

    await a.database.checkpoint(PATIENCE)
    assert (await a.sample()).replayed > a.control.checkpoint >= a.control.redo >= flushed
    assert a.control.state is ClusterState.IN_PRODUCTION


async def test_after_a_crash_only_the_wal_tells_how_far_a_primary_came(machines):
    a = await machines.primary()
    checkpoint = a.control.checkpoint
    flushed = await a.write(1, 2)

    a.kill_postmaster()
    assert await a.postmaster.changed.until(lambda: not a.postmaster.is_alive, PATIENCE)
    assert not (a.postmaster.is_ready or a.postmaster.is_stopping or a.postmaster.has_refused_to_start)
    assert a.postmaster.process and a.postmaster.was_ready
    await a.kill()
    assert (a.control.state, a.control.checkpoint) == (ClusterState.IN_PRODUCTION, checkpoint)
    end = await a.wal_end()
    assert end.history == History(1) and not end.is_reset
    assert end.position >= flushed and end.position > end.last_record > checkpoint
    assert end.last_header and end.last_header == await a.header(end.last_record)

    # Recovery stays on the timeline, and writes a checkpoint where the WAL ended.
    await a.start()
    assert a.control.timeline == 1 and a.control.checkpoint >= end.position
    assert await a.rows() == {1, 2}


async def test_a_frozen_server_still_counts_as_ready_and_answers_nothing(machines):
    a = await machines.primary()
    await a.sample()

    a.freeze(True)
    assert await a.postmaster.changed.until(lambda: a.postmaster.is_frozen, PATIENCE)
    assert a.postmaster.is_alive and a.postmaster.is_ready
    assert not await a.postmaster.accepts_connections(0.05)
    with pytest.raises(SqlTimeout):
        await a.database.ping(0.05)

    a.freeze(False)
    assert await a.postmaster.changed.until(lambda: not a.postmaster.is_frozen, PATIENCE)
    await a.write(1)


async def test_the_watchdog_kills_the_server_from_its_deadline_on(machines):
    a = await machines.primary()
    watchdog, postmaster = a.host.watchdog, a.postmaster
    watchdog.set(clock.now() + 3600)
    await a.write(1)

    watchdog.set(clock.now() + 0.05)
    await until(lambda: not postmaster.is_alive, "it is killed")
    assert not postmaster.is_stopping and not await a.commit(2)
    await a.kill()
    assert a.control.state is ClusterState.IN_PRODUCTION

    await a.launch()
    await until(lambda: not postmaster.is_alive, "a server that starts later is killed too")
    await a.kill()

    for row, instead in ((3, clock.now() + 3600), (4, None)):
        watchdog.set(instead)
        await a.start()
        await throughout(lambda: postmaster.is_alive, "it lives once the deadline is put off or taken away")
        await a.write(row)
        watchdog.set(clock.now())
        await until(lambda: not postmaster.is_alive, "it is killed again")
        await a.kill()


class Counter(Model):
    count: int = 0


async def test_a_record_counts_at_once_and_is_found_again_after_a_flush(machines):
    state = (await machines.add("a", has_data=False)).host.state
    first, second = state.open("first.json", Counter()), state.open("second.json", Counter(count=7))
    assert (first.value.count, second.value.count) == (0, 7)

    first.save(Counter(count=1))
    first.save(Counter(count=2))
    second.save(Counter(count=3))
    assert (first.value.count, second.value.count) == (2, 3)

    # Records reach the disk in order, so flushing the later one is enough.
    await second.flush(PATIENCE)
    assert [state.open(name, Counter()).value.count for name in ("first.json", "second.json")] == [2, 3]


async def test_a_slot_moves_only_forward_and_outlives_a_crash(machines):
    a = await machines.primary()

    async def restart_position():
        (slot,) = (await a.sample()).slots
        assert (slot["slotName"], slot["slotType"], slot["walStatus"]) == ("pgpod_b", "physical", "reserved")
        assert not slot["active"]
        return parse_lsn(slot["restartLsn"])

    flushed = await a.write(1)
    await a.database.create_slot("pgpod_b")
    assert await restart_position() == a.control.redo
    with pytest.raises(SqlError):
        await a.database.create_slot("pgpod_b")

    await a.database.advance_slot("pgpod_b", flushed)
    assert await restart_position() == flushed
    with pytest.raises(SqlError):
        await a.database.advance_slot("pgpod_b", flushed - 8)
    await a.database.advance_slot("pgpod_b", flushed + (1 << 30))
    assert flushed <= await restart_position() <= (await a.sample()).replayed

    await a.kill()
    await a.start()
    assert await restart_position()
    await a.database.drop_slot("pgpod_b")
    assert (await a.sample()).slots == []
    with pytest.raises(SqlError):
        await a.database.drop_slot("pgpod_b")
