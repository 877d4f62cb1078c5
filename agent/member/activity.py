"""What the reconciler is doing, for the status. The reconciler alone changes it."""

import logging

from agent.system.waiting import Notifier
from agent.wire.status import Phase

log = logging.getLogger(__name__)


class Activity:
    def __init__(self, changed: Notifier) -> None:
        self._changed = changed
        self.current: tuple[Phase, str] | None = None
        """From the start of a step until the server is ready again, or the reconciler is idle."""
        self.progress: float | None = None
        self.is_changing_data = False
        self.failure: str | None = None
        """Why the last step, or the last server, failed."""

    def begin_step(self, *, changes_data: bool) -> None:
        self.is_changing_data = changes_data

    def announce(self, phase: Phase, reason: str, progress: float | None = None) -> None:
        self.progress = progress
        if (phase, reason) != self.current:
            self.current = phase, reason
            log.info("%s: %s", phase, reason)
            self._changed.notify()

    def show_progress(self, progress: float) -> None:
        self.progress = progress

    def end_step(self, then: tuple[Phase, str] | None, failure: str | None) -> None:
        self.current, self.progress, self.failure = then, None, failure or self.failure
        self.is_changing_data = False

    def forget_failure(self) -> None:
        self.failure = None

    def clear(self) -> None:
        self.current = self.failure = None
