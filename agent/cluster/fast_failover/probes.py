"""Waits for the first of several probes to get an answer."""

import asyncio
from collections.abc import Awaitable, Callable

_STEPS = 10


class Probes:
    """Each probe returns whether it got an answer, and is repeated until one does. Leaving the block ends them."""

    def __init__(self, silence: float) -> None:
        self._step = silence / _STEPS
        self._steps_waited = 0
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> "Probes":
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def start(self, probe: Callable[[], Awaitable[bool]]) -> None:
        async def repeat() -> None:
            while not await probe():
                await asyncio.sleep(self._step)

        self._tasks.append(asyncio.create_task(repeat()))

    async def answers_soon(self) -> bool:
        """Within a tenth of the silence."""
        done, _ = await asyncio.wait(self._tasks, timeout=self._step, return_when=asyncio.FIRST_COMPLETED)
        self._steps_waited += 1
        for task in done:
            task.result()
        return bool(done)

    async def stay_silent(self) -> bool:
        """For the rest of the silence. It is counted in steps, so that a stall of this agent counts as one only."""
        while self._steps_waited < _STEPS:
            if await self.answers_soon():
                return False
        return True
