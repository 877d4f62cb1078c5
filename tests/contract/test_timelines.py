"""Promotion, and who can follow the timeline that it begins."""

from agent.postgres.control_file import ClusterState
from agent.postgres.timelines import History
from tests.contract.server import DELAYED
from tests.contract.waiting import PATIENCE, throughout, until


async def test_a_promotion_replays_all_that_was_received_and_forks_there(machines):
    a, b = await machines.primary(), await machines.add("b")
    b.user_config = DELAYED
    await b.start_standby(a)
    await b.catch_up_with(a)
    await a.write(1)
    await a.stop()
    end = await a.wal_end()
    await b.until(lambda sample: sample.replayed < sample.position == end.position, "it has more than it replayed")

    promoted = await b.promote()
    assert (promoted.timeline, promoted.is_streaming, promoted.has_apply_delay) == (2, False, False)
    assert promoted.replayed > end.position
    assert b.data.newest_history_file() == 2 and b.data.history(2) == History(2, ((1, end.position),))
    assert not b.data.is_standby()
    await until(lambda: b.control.state is ClusterState.IN_PRODUCTION, "the control file follows")
    assert b.control.timeline == 2
    await b.write(2)
    await b.database.checkpoint(PATIENCE)
    assert (b.control.checkpoint_timeline, b.control.min_recovery_point) == (2, 0)

    # A primary that stopped cleanly needs no rewind.
    await a.start_standby(b)
    following = await a.catch_up_with(b)
    assert following.timeline == 2 and a.data.history(2) == b.data.history(2)
    assert a.data.timeline_at(a.control, following.replayed) == 2
    assert await a.rows() == {1, 2}


async def test_a_new_primary_that_crashes_at_once_stays_on_its_timeline(machines):
    a, b = await machines.pair()
    await b.promote()
    flushed = await b.write(1)

    # Nothing tells the old primary.
    await a.write(2)
    assert (await a.sample()).timeline == 1

    await b.kill()
    assert b.control.timeline == 2 and not b.data.is_standby()
    end = await b.wal_end()
    assert end.history == b.data.history(2) and end.position >= flushed
    await b.start()
    assert (await b.sample()).timeline == 2
    assert await b.rows() == {1}


async def test_a_standby_that_is_behind_follows_across_skipped_timeline_numbers(machines):
    a, b = await machines.pair()
    await a.write(1)
    await b.catch_up_with(a)
    last = await b.detach()

    assert (await b.promote(timeline=4)).timeline == 4
    assert b.data.history(4) == History(4, ((1, last.replayed),))
    assert b.data.history(3) == History(3)
    await b.write(2)

    c = await machines.standby("c", b)
    assert (await c.sample()).timeline == 4 and c.data.history(4) == b.data.history(4)
    assert await c.rows() == {1, 2}

    await c.detach()
    assert (await c.promote()).timeline == 5
    assert [ancestor for ancestor, _ in c.data.history(5).forks] == [1, 4]


async def test_two_promotions_that_cannot_see_each_other_take_one_number(machines):
    a, b = await machines.pair()
    c = await machines.standby("c", a)
    await b.detach()
    await a.write(1)
    await c.catch_up_with(a)

    assert (await b.promote()).timeline == (await c.promote()).timeline == 2
    assert b.data.history(2).clashes_with(c.data.history(2))


async def test_a_standby_that_has_replayed_past_the_fork_does_not_follow(machines):
    a, b = await machines.pair()
    await b.detach()
    await b.promote()
    await b.write(2, 3, 4)
    await a.write(1)
    await a.stop()
    end = await a.wal_end()

    await a.start_standby(b)
    await until(lambda: a.data.newest_history_file() == 2, "it fetches the history all the same")

    async def stays():
        sample = await a.sample()
        return sample.replayed == end.position and sample.timeline != 2

    await throughout(stays, "it stays where it was", 0.3)
    assert a.data.timeline_at(a.control, end.position) == 1
    assert await a.rows() == {1}

    # With that history file it cannot start again, so `prepare_standby` deletes it.
    await a.stop()
    await a.launch()
    await until(lambda: not a.postmaster.is_alive, "it gives up")
    assert a.postmaster.has_refused_to_start
    await a.kill()
    await a.start_standby()
    assert a.data.newest_history_file() == 0


async def test_a_standby_s_wal_ends_in_a_shutdown_checkpoint_only_after_a_clean_stop(machines):
    a, b = await machines.pair()

    async def ends_in_shutdown(end):
        await b.until(lambda sample: sample.replayed >= end, "it has replayed that")
        return await b.data.ends_in_shutdown(b.history, end, b.control.segment_size)

    await a.write(1)
    await a.database.checkpoint(PATIENCE)
    assert not await ends_in_shutdown((await a.sample()).replayed)
    await a.stop()
    assert await ends_in_shutdown((await a.wal_end()).position)
