"""The running server: what it was started as, how often it has crashed, and whether a restart is wanted."""

from collections.abc import Mapping

from agent.member.interfaces import Postmaster
from agent.rules.plan import ServerState
from agent.system import clock
from agent.system.waiting import Notifier
from agent.wire.status import Role

# A server that has run for this long has got over its earlier crashes.
_STEADY_SECONDS = 10


class Server:
    def __init__(self, postmaster: Postmaster, changed: Notifier) -> None:
        self._postmaster = postmaster
        self._changed = changed
        self.started_as: Role | None = None
        """A standby counts as a primary from the moment that it is told to promote."""
        self.last_ready: object = None
        """The latest postmaster that was seen to accept connections."""
        self.limit_overrides: Mapping[str, int] = {}
        """Shared limits that it was started with, above the configured ones."""
        self.wants_restart = False
        self.crashes = 0
        self.crashes_in_a_row = 0
        self.failed_starts = 0
        """Crashes and failed steps in a row that a full disk does not explain."""

    def state(self, *, wants_writes: bool) -> ServerState:
        postmaster, is_primary = self._postmaster, self.started_as is Role.PRIMARY
        if not postmaster.process:
            return ServerState.DOWN
        # A primary that is stopping because it lost its role is still called one, so that the reason is given.
        if not postmaster.is_alive or (postmaster.is_stopping and (wants_writes or not is_primary)):
            return ServerState.EXITING
        if is_primary:
            return ServerState.PRIMARY
        return ServerState.STANDBY if postmaster.is_ready else ServerState.RECOVERING

    def request_restart(self) -> None:
        self.wants_restart = True
        self._changed.notify()

    def launch(self, role: Role, limit_overrides: Mapping[str, int]) -> None:
        self.wants_restart, self.limit_overrides = False, limit_overrides
        self._postmaster.launch(limit_overrides)
        self.started_as = role

    def note_ready(self) -> None:
        self.last_ready = self._postmaster.process
        self._changed.notify()

    async def promote(self) -> None:
        self.started_as = Role.PRIMARY
        try:
            await self._postmaster.request_promotion()
        except OSError:
            # It counts as a primary by now, and so would never be told to promote again.
            self._postmaster.begin_stop()
            raise

    def note_failed_start(self, *, is_disk_full: bool) -> None:
        self.failed_starts = 0 if is_disk_full else self.failed_starts + 1

    def note_crash(self, *, is_disk_full: bool) -> None:
        postmaster = self._postmaster
        if postmaster.was_ready and clock.now() - postmaster.started_at > _STEADY_SECONDS:
            self.crashes_in_a_row = self.failed_starts = 0
        self.crashes += 1
        self.crashes_in_a_row += 1
        self.note_failed_start(is_disk_full=is_disk_full)

    def forget(self, *, has_crashed: bool) -> None:
        """Once no process of it is left."""
        if not has_crashed and self._postmaster.was_ready:
            self.crashes_in_a_row = self.failed_starts = 0
        self._postmaster.forget()
        self.started_as = None
