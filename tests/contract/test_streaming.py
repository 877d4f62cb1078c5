"""A standby: what it reports, what it has, and when the two differ."""

import pytest

from agent.member.interfaces import ReplayState
from agent.postgres.control_file import ClusterState
from agent.postgres.session import SqlError
from agent.wire.lsn import parse_lsn
from tests.contract.server import DELAYED, sender
from tests.contract.waiting import PATIENCE, throughout, until


async def test_both_ends_report_what_a_standby_has_received_and_replayed(machines):
    a, b = await machines.pair()
    assert b.data.is_standby() and b.control.state is ClusterState.IN_ARCHIVE_RECOVERY
    assert b.postmaster.has_asked_for_wal and len(b.postmaster.wal_receivers()) == 1
    assert await b.database.replay_state(0) == ReplayState(is_idle=False, is_detached=False)

    await a.write(1)
    await b.catch_up_with(a)
    await b.pause_replay()
    flushed = await a.write(2)
    paused = await b.until(lambda sample: sample.position >= flushed, "it receives while paused")
    assert (paused.is_primary, paused.is_streaming, paused.is_paused, paused.timeline) == (False, True, True, 1)
    assert paused.replayed < flushed
    assert await b.rows() == {1}
    seen = await a.until(lambda sample: parse_lsn(sender(sample, b)["flushLsn"]) >= flushed, "it hears of the flush")
    assert parse_lsn(sender(seen, b)["replayLsn"]) <= paused.replayed
    assert sender(seen, b)["syncState"] == "async"

    await b.database.resume_replay()
    assert not (await b.catch_up_with(a)).is_paused
    assert await b.rows() == {1, 2}


async def test_a_cut_stream_looks_alive_from_both_ends(machines):
    a, b = await machines.pair()

    b.cut_from(a)
    flushed = await a.write(1)
    silent = await b.until(lambda sample: sample.seconds_since_message > 0.15, "it hears nothing")
    assert silent.is_streaming and silent.position < flushed
    assert sender(await a.sample(), b)["state"] == "streaming"

    b.reconnect_to(a)
    await b.catch_up_with(a)
    assert await b.rows() == {1}


async def test_a_shutdown_sends_its_checkpoint_to_each_standby_that_answers(machines):
    a, b = await machines.pair()
    await a.write(1)

    await a.stop()
    end = await a.wal_end()
    last = await b.detach()
    assert last.replayed == last.position == end.position > a.control.checkpoint
    assert (last.is_streaming, last.timeline) == (False, 0)
    assert await b.rows() == {1}

    await b.stop(on_clean=lambda: pytest.fail("only a primary's shutdown counts as clean"))
    assert (b.control.state, b.control.checkpoint) == (ClusterState.SHUT_DOWN_IN_RECOVERY, a.control.checkpoint)
    assert await b.wal_end() == end
    assert b.digest(end.position) == a.digest(end.position) is not None
    assert b.digest(end.position + (1 << 30)) is None
    assert await b.header(end.position + (1 << 30)) == b""


async def test_a_shutdown_is_clean_although_a_standby_that_is_cut_off_gets_none_of_it(machines):
    a, b = await machines.pair()
    b.cut_from(a)
    flushed = await a.write(1)

    await a.stop(for_replicas=0.05)
    assert a.control.state is ClusterState.SHUT_DOWN
    assert (await b.detach()).position < flushed
    assert await b.rows() == set()


async def test_a_standby_whose_replay_waits_is_detached_only_once_its_receiver_is_ended(machines):
    a, b = await machines.pair()
    await b.pause_replay()
    flushed = await a.write(1)
    before = await b.until(lambda sample: sample.position >= flushed, "it receives")
    (receiver,) = b.postmaster.wal_receivers()

    b.configure(endpoints=())
    await b.until(lambda sample: sample.configured_at != before.configured_at, "it reloads")
    flushed = await a.write(2)
    await a.until(lambda sample: parse_lsn(sender(sample, b)["flushLsn"]) >= flushed, "it still confirms")
    assert not (await b.database.replay_state(0)).is_detached
    assert (await b.database.replay_state(receiver)).is_detached

    async def is_detached():
        return await b.database.replay_state(0) == ReplayState(is_idle=False, is_detached=True)

    b.postmaster.terminate_process(receiver)
    await until(is_detached, "it is detached")
    await a.until(lambda sample: not sample.senders, "its sender ends")

    later = await a.write(3)
    await b.database.resume_replay()
    last = await b.detach()
    assert flushed <= last.replayed == last.position < later
    assert b.postmaster.wal_receivers() == []
    assert await b.rows() == {1, 2}


async def test_a_standby_that_lost_its_primary_is_idle_but_not_detached_and_connects_again(machines):
    a, b = await machines.pair()
    await a.kill()

    async def is_idle():
        state = await b.database.replay_state(0)
        assert not state.is_detached
        return state.is_idle

    await until(is_idle, "replay waits")
    assert b.postmaster.is_ready and not (await b.sample()).is_streaming

    await a.start()
    await a.write(1)
    await b.catch_up_with(a)
    assert await b.rows() == {1}


async def test_a_restarted_standby_reports_only_what_it_has_replayed(machines):
    a, b = await machines.pair()
    await b.pause_replay()
    flushed = await a.write(1, 2)
    await b.until(lambda sample: sample.position >= flushed, "it receives")

    # Killing the receiver ends the whole server.
    b.postmaster.kill_process(*b.postmaster.wal_receivers())
    await until(lambda: not b.postmaster.is_alive, "it crashes")
    await b.kill()
    assert b.control.state is ClusterState.IN_ARCHIVE_RECOVERY
    assert max(b.control.checkpoint, b.control.min_recovery_point) < flushed
    end = await b.wal_end()
    assert end.position >= flushed

    b.user_config = DELAYED
    await b.start_standby()
    early = await b.until(lambda sample: sample.is_delaying, "replay waits")
    assert early.has_apply_delay and not early.is_paused
    assert early.position == early.replayed < flushed
    assert await b.database.replay_state(0) == ReplayState(is_idle=False, is_detached=True)
    assert not b.postmaster.has_asked_for_wal

    b.configure(ignores_apply_delay=True)
    assert (await b.detach()).replayed == end.position
    assert await b.rows() == {1, 2}


async def test_a_standby_that_names_a_slot_needs_it_and_holds_it(machines):
    a, b = await machines.primary(), await machines.add("b")
    b.configure(slot="pgpod_b")
    await b.start_standby(a)
    flushed = await a.write(1)

    async def has_nothing():
        return (await b.sample()).position < flushed

    await until(lambda: b.postmaster.has_asked_for_wal, "it asks")
    await throughout(has_nothing, "it gets nothing without its slot")

    await a.database.create_slot("pgpod_b")
    await b.catch_up_with(a)
    moved = await a.until(lambda sample: parse_lsn(sample.slots[0]["restartLsn"]) >= flushed, "the slot moves")
    assert moved.slots[0]["active"]
    with pytest.raises(SqlError) as refusal:
        await a.database.drop_slot("pgpod_b")
    assert refusal.value.sqlstate == "55006"


async def test_a_standby_passes_on_what_it_has_not_yet_replayed_and_then_its_new_timeline(machines):
    a, b = await machines.pair()
    await b.pause_replay()
    flushed = await a.write(1)
    await b.until(lambda sample: sample.position >= flushed, "it receives")
    await a.kill()

    c = await machines.standby("c", b)
    await c.until(lambda sample: sample.replayed >= flushed, "it overtakes its source")
    assert (await b.rows(), await c.rows()) == (set(), {1})

    await b.database.resume_replay()
    await b.promote()
    await b.write(2)
    assert (await c.catch_up_with(b)).timeline == 2
    assert await c.rows() == {1, 2}


async def test_wal_that_no_slot_keeps_is_lost_to_a_standby_at_the_next_checkpoint(machines):
    a, b = await machines.primary(), await machines.add("b")
    needed, segment_size = b.control.checkpoint, b.control.segment_size
    await a.database.create_slot("pgpod_b")
    assert not a.data.has_wal_beyond(needed, segment_size)
    await a.fill_segment()
    assert a.data.has_wal_beyond(needed, segment_size)
    await a.database.checkpoint(PATIENCE)
    assert a.data.oldest_wal(segment_size) <= needed

    await a.database.drop_slot("pgpod_b")
    await a.database.checkpoint(PATIENCE)
    assert a.data.oldest_wal(segment_size) > needed
    assert await a.header(needed) == b""

    async def has_nothing():
        return await b.rows() == set()

    await b.start_standby(a)
    await until(lambda: b.postmaster.has_asked_for_wal, "it asks")
    await throughout(has_nothing, "it gets nothing")


async def test_a_reader_holds_up_replay_until_its_session_is_ended(machines):
    a, b = await machines.pair()
    assert await b.database.end_sessions_that_block_replay() == 0
    await b.block_replay_with_query(a)
    flushed = await a.write(1)
    held = await b.until(lambda sample: sample.position >= flushed, "it receives")
    assert held.replayed < flushed and not held.is_paused

    assert await until(b.database.end_sessions_that_block_replay, "the reader is found") == 1
    await b.catch_up_with(a)
    assert await b.rows() == {1}
