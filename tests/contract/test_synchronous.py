"""When a commit is acknowledged, and what that proves."""

from agent.postgres.control_file import ClusterState
from tests.contract.server import sender
from tests.contract.waiting import throughout, until


async def test_a_commit_waits_until_enough_of_the_named_standbys_have_flushed_it(machines):
    a, b = await machines.pair()
    c = await machines.standby("c", a)
    await a.require(2, "b", "c")
    assert (await a.sample()).synchronous_standby_names == 'ANY 2 ("b", "c")'
    await a.until(lambda sample: [row["syncState"] for row in sample.senders] == ["quorum"] * 2, "both count")
    await b.pause_replay()
    await a.write(1)
    assert await b.rows() == set()

    c.cut_from(a)
    commit = await a.begin_waiting_commit(2)
    await throughout(lambda: not commit.done(), "one standby is too few")
    assert await a.rows() == {1}

    c.reconnect_to(a)
    assert await commit
    assert await a.rows() == {1, 2}


async def test_a_standby_counts_by_the_name_that_it_gives(machines):
    a, b = await machines.pair()
    await a.require(1, "c")
    commit = await a.begin_waiting_commit(1)

    # A standby shows a commit that its primary has not acknowledged.
    await b.catch_up_with(a)
    assert await b.rows() == {1}
    assert sender(await a.sample(), b)["syncState"] == "async" and not commit.done()

    b.configure(application_name="c")
    assert await commit


async def test_a_shutdown_acknowledges_no_waiting_commit_and_keeps_it(machines):
    a = await machines.primary()
    await a.require(1)
    commit = await a.begin_waiting_commit(1)
    await a.database.write_wal_record()

    await a.stop()
    assert not await commit
    assert a.control.state is ClusterState.SHUT_DOWN

    await a.start()
    assert await a.rows() == {1}


async def test_a_lowered_setting_acknowledges_the_commits_that_wait(machines):
    a, b = await machines.pair()
    await a.require(2, "b", "c")
    commit = await a.begin_waiting_commit(1)

    await a.require(1, "b", "c")
    assert await commit

    await b.detach()
    commit = await a.begin_waiting_commit(2)
    await a.require(0)
    assert await commit
    assert await b.rows() == {1}


async def test_a_promoted_standby_waits_for_the_standbys_that_were_set_beforehand(machines):
    a, b = await machines.pair()
    await b.require(1, "a")
    await a.stop()
    await b.detach()
    await b.promote()
    commit = await b.begin_waiting_commit(1)

    await a.start_standby(b)
    assert await commit


async def test_a_standby_that_is_ahead_on_one_timeline_confirms_what_it_never_got(machines):
    a, b = await machines.pair()
    await a.write(*range(1, 11))
    await a.stop()
    end = await a.wal_end()
    await b.detach()

    old_copy = await machines.primary("old")
    await old_copy.require(1, "b")
    commit = await old_copy.begin_waiting_commit(100)
    b.follow(old_copy)
    assert await commit
    assert await b.rows() == set(range(1, 11))

    # Once the copy has written as much, only the contents tell its WAL from the original's.
    await b.detach()
    await old_copy.require(0)
    assert await old_copy.write(*range(101, 116)) > end.position
    assert old_copy.digest(end.position) not in (None, a.digest(end.position))
    assert await old_copy.header(end.last_record) not in (b"", end.last_header)


async def test_a_standby_on_a_later_timeline_confirms_nothing_for_the_old_primary(machines):
    a, b = await machines.pair()
    await b.promote()
    await b.write(*range(1, 6))
    await b.stop()
    await a.require(1, "b")
    commit = await a.begin_waiting_commit(100)

    await b.start_standby(a)
    await until(lambda: b.postmaster.has_asked_for_wal, "it asks")
    await throughout(lambda: not commit.done(), "the commit waits")


async def test_a_standby_that_is_past_the_fork_confirms_what_it_never_got(machines):
    a, b = await machines.pair()
    await b.detach()
    await a.write(*range(1, 11))
    await a.stop()
    await b.promote()
    await b.require(1, "a")
    commit = await b.begin_waiting_commit(100)

    await a.start_standby(b)
    assert await commit
    assert 100 not in await a.rows()
