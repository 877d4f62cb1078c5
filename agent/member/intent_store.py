"""The one owner of the intent."""

import logging
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from agent.member.interfaces import StateStore
from agent.rules.intent import Intent
from agent.system import clock, randomness
from agent.system.waiting import Notifier

log = logging.getLogger(__name__)
P = ParamSpec("P")
_FLUSH_SECONDS = 10


def new_promotion_id() -> str:
    """Sorts by time, so that of two primaries on one timeline the later wins."""
    return f"{clock.wall_time_ns():x}-{randomness.hex_id(8)}"


class IntentStore:
    """It takes transitions and no values, so nobody can write back an intent that was read before an `await`."""

    def __init__(self, state: StateStore, changed: Notifier) -> None:
        self._record = state.open("intent.json", Intent())
        self._changed = changed

    @property
    def value(self) -> Intent:
        return self._record.value

    def apply(self, transition: Callable[Concatenate[Intent, P], Intent], *args: P.args, **kwargs: P.kwargs) -> None:
        """Counts at once, so that stopping writes needs no disk. Even without a change, it retries a failed write."""
        before = self.value
        intent = transition(before, *args, **kwargs)
        self._record.save(intent)
        if intent is before or intent == before:
            return
        if intent.role and (intent.role, intent.upstream) != (before.role, before.upstream):
            log.info("this member is to be the %s", f"replica of {intent.upstream}" if intent.upstream else intent.role)
        self._changed.notify()

    async def flush(self, timeout: float = _FLUSH_SECONDS) -> None:
        """Waits until the intent is on disk, as it must be before a step or a reply relies on it."""
        await self._record.flush(timeout)
