"""Cloning, rewinding and setting aside."""

import pytest

from agent.postgres.control_file import ClusterState
from agent.wire.errors import OperationalError
from tests.contract.server import ignore
from tests.contract.waiting import PATIENCE


async def rewind(server, primary):
    """Why it can never be rewound, if so, and what it asked to have recorded."""
    recorded = []

    async def record(is_rewinding):
        recorded.append(is_rewinding)

    source, reply = await server.join(primary)
    return await server.host.provisioner.rewind(source, reply, None, ignore, record), recorded


async def test_a_clone_counts_only_once_it_is_moved_in_and_needs_no_primary_to_start(machines):
    a, b = await machines.primary(), await machines.add("b", has_data=False)
    provisioner = b.host.provisioner
    await a.write(1)

    await provisioner.clear_staging()
    await provisioner.stage_clone(*await b.join(a), ignore)
    assert b.data.is_empty() and b.control is None

    await provisioner.move_in()
    assert b.data.is_standby() and b.data.has_backup_label()
    assert not (b.data.is_empty() or b.data.is_moving() or b.data.is_prepared())
    assert (b.control.system_id, b.control.state) == (a.control.system_id, ClusterState.IN_PRODUCTION)

    await b.start_standby()
    assert not b.data.has_backup_label()
    assert await b.rows() == {1}
    assert (await b.sample()).slots == []

    await a.write(2)
    b.follow(a)
    await b.catch_up_with(a)
    assert await b.rows() == {1, 2}


async def test_data_that_is_set_aside_leaves_an_empty_directory_which_a_failed_clone_keeps(machines):
    a, b = await machines.primary(), await machines.add("b")
    provisioner, segment_size = b.host.provisioner, b.control.segment_size
    assert await provisioner.why_no_room_to_set_aside(0, segment_size, is_asked=False) is None

    await provisioner.set_aside(is_asked=False, discards=False, is_half_rewound=False)
    assert b.data.is_empty() and b.control is None and not b.data.is_moving()
    assert await provisioner.why_no_room_to_set_aside(0, segment_size, is_asked=False)
    assert await provisioner.why_no_room_to_set_aside(0, segment_size, is_asked=True) is None

    source, reply = await b.join(a)
    await a.stop()
    await provisioner.clear_staging()
    with pytest.raises(OperationalError):
        await provisioner.stage_clone(source, reply, ignore)
    assert b.data.is_empty()


async def test_a_rewind_drops_what_lies_past_the_fork_but_only_after_a_clean_stop(machines):
    a, b = await machines.pair()
    await a.write(1)
    await b.catch_up_with(a)
    await b.detach()
    await a.write(2)
    await a.kill()
    await b.promote()
    await b.write(3)

    control, end = a.control, await a.wal_end()
    cause, recorded = await rewind(a, b)
    assert cause and recorded == [True, False]
    assert (a.control, await a.wal_end()) == (control, end)

    # As a standby, a primary that crashed is ready only at the end of its WAL, and adds nothing to that.
    await a.start_standby()
    assert (await a.sample()).replayed == end.position
    await a.database.checkpoint(PATIENCE)
    await a.stop()
    assert (a.control.state, a.control.min_recovery_point) == (ClusterState.SHUT_DOWN_IN_RECOVERY, end.position)

    assert await rewind(a, b) == (None, [True])
    assert a.data.is_standby() and a.data.has_backup_label()
    assert (a.control.state, a.control.timeline) == (ClusterState.IN_ARCHIVE_RECOVERY, 2)
    assert a.data.history(2) == b.data.history(2)
    assert a.control.min_recovery_point > b.data.history(2).start

    await b.write(4)
    await a.start_standby(b)
    assert (await a.catch_up_with(b)).timeline == 2
    assert await a.rows() == {1, 3, 4}


async def test_a_rewind_finds_nothing_to_do_where_one_timeline_has_two_contents(machines):
    a, copy = await machines.primary(), await machines.primary("copy")
    await a.write(1)
    await copy.write(2)
    await copy.stop()

    assert await rewind(copy, a) == (None, [True])
    await copy.start_standby()
    assert await copy.rows() == {2}
