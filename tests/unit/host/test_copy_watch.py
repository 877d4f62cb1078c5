"""When a silent clone or rewind is given up. tests/slow/test_silent_source.py has real ones."""

import asyncio
from types import SimpleNamespace

import pytest

from agent.host import copy_watch


@pytest.mark.parametrize(
    ("silent_from", "works_until", "given_up_at"),
    [(0, 0, 30), (100, 0, 130), (0, 600, 630), (5000, 0, None), (0, 5000, None)],
)
def test_only_a_silent_copy_that_nobody_works_on_is_given_up(monkeypatch, silent_from, works_until, given_up_at):
    clock, asked, given_up = SimpleNamespace(now=0), [], []
    real_sleep = asyncio.sleep

    async def sleep(seconds):
        clock.now += seconds
        await real_sleep(0)

    async def is_working():
        asked.append(clock.now)
        return clock.now <= works_until

    async def copy():
        silence = lambda: max(0, clock.now - silent_from)  # noqa: E731
        async with copy_watch.watching_source(silence, is_working, lambda: given_up.append(clock.now)):
            while clock.now < 1000 and not given_up:
                await real_sleep(0)

    monkeypatch.setattr(copy_watch, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(copy())

    assert given_up == ([given_up_at] if given_up_at else [])
    assert all(moment > silent_from for moment in asked)
