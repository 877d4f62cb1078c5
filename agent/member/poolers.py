"""The poolers that watch this member, and the hold that makes them finish their transactions before a planned stop.

A member never calls a pooler. Each keeps a call open, whose reply tells it of a hold; see `agent/api/poolers.py`.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from agent.member.shutdown import Shutdown
from agent.postgres.session import SqlError
from agent.system import clock
from agent.system.waiting import Notifier

log = logging.getLogger(__name__)
# A pooler calls every two seconds. One that has been silent for this long is not waited for.
_FORGET_SECONDS = 10
_MOST_POOLERS = 256
# A hold outlasts its wait by this long. By then the stop has begun, or was called off.
_STOP_BEGINS_WITHIN_SECONDS = 1
_SHARE_OF_TIME_LEFT_AT_EXIT = 0.25
_CHECKPOINT_SECONDS = 60


@dataclass(frozen=True)
class _Pooler:
    name: str
    heard_at: float
    drained_for: int = 0


class Poolers:
    def __init__(self, pause_timeout: float, shutdown: Shutdown, is_serving: Callable[[], bool]) -> None:
        self._pause_timeout = pause_timeout
        self._shutdown = shutdown
        self._is_serving = is_serving
        self._by_id: dict[str, _Pooler] = {}
        self._hold = 0
        self._waiting_stops = 0
        self._held_until = 0.0
        self.changed = Notifier()

    @property
    def hold(self) -> int | None:
        return self._hold if self._waiting_stops or clock.now() < self._held_until else None

    @property
    def _must_drain(self) -> bool:
        """Whether a pooler may have transactions open here."""
        return bool(self._by_id) and self._is_serving() and bool(self._live())

    def _live(self) -> dict[str, _Pooler]:
        return {key: pooler for key, pooler in self._by_id.items() if clock.now() - pooler.heard_at < _FORGET_SECONDS}

    def hear(self, pooler_id: str, name: str, drained_for: int | None = None) -> None:
        self._by_id = self._live()
        if (known := self._by_id.get(pooler_id)) or len(self._by_id) < _MOST_POOLERS:
            self._by_id[pooler_id] = _Pooler(name, clock.now(), drained_for or (known.drained_for if known else 0))
        if drained_for:
            self.changed.notify()

    def forget(self, pooler_id: str) -> None:
        self._by_id.pop(pooler_id, None)
        self.changed.notify()

    def review(self) -> None:
        """Ends a hold once its stop has begun, so that it does not outlast a quick restart."""
        if self._held_until and not self._is_serving():
            self._held_until = 0
        self.changed.notify()

    async def drain(
        self, step: Callable[[str], None] = lambda _: None, checkpoint: Callable[[float], Awaitable[None]] | None = None
    ) -> None:
        """Call it right before stopping the primary on purpose. Without poolers it returns without yielding.

        They hold their clients from now until a primary serves again, so nothing has to release them. A `checkpoint`
        comes first, while they still run, and leaves the shutdown less to write.
        """
        if checkpoint and self._must_drain:
            step("checkpoint")
            with suppress(SqlError):
                await checkpoint(_CHECKPOINT_SECONDS)
        if not self._must_drain:
            return
        step("drain poolers")
        limit = min(self._pause_timeout, self._shutdown.seconds_left(float("inf")) * _SHARE_OF_TIME_LEFT_AT_EXIT)
        if self.hold is None:
            self._hold += 1
        self._waiting_stops += 1
        try:
            self.changed.notify()
            await self.changed.until(lambda: not self._undrained() or not self._is_serving(), limit)
        finally:
            self._waiting_stops -= 1
            self._held_until = clock.now() + _STOP_BEGINS_WITHIN_SECONDS if self._is_serving() else 0
        if self._is_serving() and (late := self._undrained()):
            log.warning("not waiting over %gs for the pooler %s; its open transactions fail", limit, ", ".join(late))

    def _undrained(self) -> list[str]:
        return sorted(pooler.name for pooler in self._live().values() if pooler.drained_for != self._hold)
