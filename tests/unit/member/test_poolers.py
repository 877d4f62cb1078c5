import asyncio
from types import SimpleNamespace

import pytest

from agent.member.poolers import Poolers
from agent.member.shutdown import Shutdown
from agent.system import clock
from agent.system.waiting import Notifier


@pytest.fixture
def world(monkeypatch):
    made = SimpleNamespace(now=100.0, is_serving=True, shutdown=Shutdown(Notifier()))
    monkeypatch.setattr(clock, "now", lambda: made.now)
    made.poolers = Poolers(3600, made.shutdown, lambda: made.is_serving)
    return made


def returns_without_yielding(coroutine):
    try:
        coroutine.send(None)
    except StopIteration:
        return True
    return False


async def begin(poolers):
    task = asyncio.create_task(poolers.drain())
    await asyncio.sleep(0)
    return task


def test_nothing_waits_for_no_pooler_a_silent_one_one_that_left_or_on_a_replica(world):
    poolers = world.poolers
    assert returns_without_yielding(poolers.drain())
    poolers.hear("1", "silent")
    world.now += 11
    poolers.hear("2", "left")
    poolers.forget("2")
    assert returns_without_yielding(poolers.drain())
    poolers.hear("3", "live")
    world.is_serving = False
    assert returns_without_yielding(poolers.drain()) and poolers.hold is None


def test_it_waits_for_every_pooler_and_a_report_on_an_earlier_hold_does_not_count(world):
    async def story(poolers):
        poolers.hear("1", "one")
        first = await begin(poolers)
        earlier = poolers.hold
        poolers.hear("1", "one", earlier)
        await first
        world.now += 2
        assert poolers.hold is None

        second = await begin(poolers)
        poolers.hear("2", "newcomer")
        poolers.hear("1", "one", poolers.hold)
        poolers.hear("2", "newcomer", earlier)
        assert not (await asyncio.wait([second], timeout=0.01))[0]
        poolers.hear("2", "newcomer", poolers.hold)
        await second
        assert poolers.hold

        world.is_serving = False
        poolers.review()
        world.is_serving = True
        assert poolers.hold is None

    asyncio.run(story(world.poolers))


def test_a_hold_whose_caller_was_cancelled_ends_and_one_at_exit_leaves_time_to_stop(world):
    async def story(poolers):
        poolers.hear("1", "one")
        (task := await begin(poolers)).cancel()
        await asyncio.wait([task])
        world.now += 2
        assert poolers.hold is None

        world.shutdown.begin(0.04)
        await asyncio.wait_for(poolers.drain(), 30)

    asyncio.run(story(world.poolers))
