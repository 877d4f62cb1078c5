"""Waiting on the event loop's time, which is real on one side of the contract and virtual on the other."""

import asyncio
import inspect

from agent.postgres.session import SqlError
from agent.system.waiting import poll

PATIENCE = 30


async def _ask(condition):
    answer = condition()
    return await answer if inspect.isawaitable(answer) else answer


async def until(condition, what):
    """Returns the condition's first true value. A server that does not answer counts as not yet."""
    last = None

    async def holds():
        nonlocal last
        try:
            last = await _ask(condition)
        except SqlError as error:
            last = error
            return False
        return last

    assert await poll(holds, PATIENCE), f"not within {PATIENCE}s: {what} (last: {last!r})"
    return last


async def throughout(condition, what, seconds=0.15):
    """For what must not happen, which no waiting can prove."""
    for _ in range(5):
        await asyncio.sleep(seconds / 5)
        assert await _ask(condition), what
