"""The task that keeps an eye on the running server, and draws the conclusions that take time to draw."""

import logging
from contextlib import suppress

from agent.member.progress import ProgressMonitor
from agent.member.replay import end_wal_receiver, free_replay
from agent.member.state import Member, new_mark
from agent.postgres.sample import Sample
from agent.postgres.session import SqlError
from agent.system import clock
from agent.system.waiting import PeriodicTask
from agent.wire.status import Role
from agent.wire.warnings import StatusWarning, WarningCode

log = logging.getLogger(__name__)
_QUIET_SECONDS = 10
_FREE_REPLAY_SECONDS = 0.05
_FIRST_MOMENTS_SECONDS = 0.8
_CAUGHT_UP_BYTES = 16 << 20
_STRANDED_SECONDS = 3
_STRANDED_WITH_ARCHIVE_SECONDS = 60
_NO_PG_WALDUMP = StatusWarning(
    code=WarningCode.NO_PG_WALDUMP,
    message="pg_waldump is not among PostgreSQL's programs, so after a crash an old copy of this volume would not be "
    "noticed; install it (some distributions have it in the contrib package)",
)


class Watch:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._started: object = None
        self._configured_at: str | None = None
        self._running_limits: dict[str, int] = {}
        self._primary_since = self._detached_since = 0.0
        self.unresponsive_since: float | None = None
        self.refuses_connections = False
        self.progress = ProgressMonitor(member)
        self.task = PeriodicTask("watching PostgreSQL", self._look, _QUIET_SECONDS)
        if not member.data.can_find_wal_end:
            member.warnings.add_source(lambda: [_NO_PG_WALDUMP])
        member.server_spoke.listen(self.task.wake)
        member.changed.on_difference(self._circumstances, self.task.wake)
        member.changed.on_difference(lambda: member.guidance.primary, self._note_new_primary)
        member.changed.on_difference(
            lambda: (member.guidance.is_detached, member.guidance.donor), self._note_detachment
        )

    def _note_detachment(self) -> None:
        self._detached_since = clock.now()

    def _circumstances(self) -> object:
        member = self._member
        postmaster = member.postmaster
        return (
            postmaster.process,
            postmaster.is_frozen,
            member.started_as,
            member.guidance.primary,
            member.must_replay_everything,
        )

    def _note_new_primary(self) -> None:
        self._primary_since = clock.now()

    async def _look(self) -> float | None:
        member = self._member
        postmaster = member.postmaster
        if not postmaster.is_ready:
            self.refuses_connections = False
            self.unresponsive_since = (self.unresponsive_since or clock.now()) if postmaster.is_frozen else None
            self.progress.check_closed_server()
            if not postmaster.is_alive:
                return None
            await self._find_wal_end_of_inconsistent_standby()
            member.changed.notify()
            return min(max(0.01, (clock.now() - postmaster.started_at) / 10), 1)
        self.note_ready()
        sample = await member.observer.refresh()
        if sample and sample.is_primary and member.started_as is Role.REPLICA:
            self._stop_unasked_promotion()
            return None
        await self._judge_health(sample)
        if sample:
            await self.read_settings(sample)
            if sample.is_primary:
                self._note_leadership(sample)
            else:
                self._judge_standby(sample)
            await self.progress.check(sample)
        if member.must_replay_everything or self._keeps_commits_waiting():
            await free_replay(member)
        if member.must_replay_everything:
            if not member.guidance.donor and member.started_as is Role.REPLICA:
                end_wal_receiver(member, clock.now() - max(self._detached_since, postmaster.started_at))
            return _FREE_REPLAY_SECONDS
        if self.progress.stall:
            return 1
        is_settled = sample and (
            sample.is_primary or sample.is_delaying or (sample.is_streaming and member.has_caught_up)
        )
        if not is_settled or self.unresponsive_since:
            return 0.25 if member.guidance.primary else 1
        return member.settings.lease_duration / 4 if member.settings.uses_lease and member.observer.is_primary else None

    def _stop_unasked_promotion(self) -> None:
        member = self._member
        member.postmaster.begin_stop()
        log.error("stopping PostgreSQL, which was promoted by hand and would be a second writer; use `pgpod promote`")
        member.intend(member.intent.replace(has_stray_wal=True))

    def _keeps_commits_waiting(self) -> bool:
        """A standby connects anew only once it has replayed all that it has, so held replay can stop every commit."""
        member, primary = self._member, self._member.primary_report
        if not primary or not primary.lacks_replicas or not member.settings.candidate or member.observer.is_streaming:
            return False
        # Any primary lacks replicas in its first moments.
        return member.primary_heard_at - self._primary_since > _FIRST_MOMENTS_SECONDS

    async def _find_wal_end_of_inconsistent_standby(self) -> None:
        """It answers no query, yet may have confirmed commits, so a former primary waits to hear where its WAL ends."""
        member = self._member
        observer, child = member.observer, member.postmaster.process
        if (
            member.started_as is not Role.REPLICA
            or not member.postmaster.has_asked_for_wal
            or not member.settings.candidate
        ):
            return
        if member.guidance.primary or member.postmaster.is_stopping:
            observer.wal_end = None
        elif not observer.wal_end and (control := observer.read_control()):
            end = await member.data.find_wal_end(control)
            if member.postmaster.process is child and not member.guidance.primary:
                observer.note_wal_end(control, end)

    def note_ready(self) -> None:
        member = self._member
        if self._started is member.postmaster.process:
            return
        self._started, self._configured_at = member.postmaster.process, None
        self._running_limits = {}
        member.activity = member.failure = None
        member.live.note_start()
        log.info("PostgreSQL is running as a %s", member.started_as)
        member.changed.notify()

    async def _judge_health(self, sample: Sample | None) -> None:
        member = self._member
        error = member.observer.error
        answers = sample is not None or (error is not None and error.is_answer) or await self._answers_slowly()
        accepts = answers and await member.postmaster.accepts_connections(2)
        self.refuses_connections = answers and not accepts and member.postmaster.is_ready
        if accepts:
            self.unresponsive_since = None
        elif member.postmaster.is_ready:
            self.unresponsive_since = self.unresponsive_since or clock.now()

    async def _answers_slowly(self) -> bool:
        """A server that is only busy must not lose its role."""
        with suppress(SqlError):
            await self._member.database.ping(2)
            return True
        return False

    async def read_settings(self, sample: Sample) -> None:
        """Scanning pg_settings is too slow for every status, so it is done when the configuration was loaded anew."""
        if sample.configured_at == self._configured_at:
            return
        member = self._member
        with suppress(SqlError, OSError):
            loaded = await member.database.loaded_settings()
            self._configured_at = sample.configured_at
            # Someone may have used ALTER SYSTEM on what the agent owns.
            member.configure()
            self._running_limits = dict(loaded.limits)
            configured = member.host.config.configured_limits(member.live.config)
            waiting = set(loaded.pending_restart)
            waiting |= {name for name, pinned in member.limit_overrides.items() if pinned != configured[name]}
            member.pending_restart = {
                name: name in configured and configured[name] < self._running_limits[name] for name in sorted(waiting)
            }

    def _note_leadership(self, sample: Sample) -> None:
        member = self._member
        intent = member.intent
        member.has_caught_up = True
        if intent.role is Role.PRIMARY and (intent.led_timeline != sample.timeline or not intent.lineage):
            member.intend(intent.leading(sample.timeline, member.settings.name, new_mark()))

    def _judge_standby(self, sample: Sample) -> None:
        member = self._member
        primary = member.primary_report
        self._check_limits()
        self.note_catching_up(sample)
        if member.intent.lost_wal and not member.lost_wal:
            member.intend(member.intent.replace(lost_wal=None))
        if not primary or sample.is_streaming:
            return
        can_fetch = "restore_command" in member.archive.parameters()
        stuck = sample.taken_at - max(member.observer.moved_at, self._primary_since)
        is_too_late = sample.position < primary.oldest_wal and not (sample.is_paused or sample.is_delaying)
        is_stuck = is_too_late and stuck > (_STRANDED_WITH_ARCHIVE_SECONDS if can_fetch else _STRANDED_SECONDS)
        # After a restart, a standby reports only what it has replayed, and streams once its own WAL is used up.
        if is_stuck and not (
            member.observer.has_wal_beyond(sample.position) and not member.postmaster.has_asked_for_wal
        ):
            member.beyond_repair = "the primary no longer has the WAL that it needs"
        member.changed.notify()

    def note_catching_up(self, sample: Sample) -> bool:
        member = self._member
        member.has_caught_up |= sample.is_delaying
        if sample.is_streaming and (primary := member.primary_report):
            is_near = max(primary.position, sample.sender_position) - sample.replayed <= _CAUGHT_UP_BYTES
            member.has_caught_up |= is_near and sample.timeline == primary.timeline
        return member.has_caught_up

    @property
    def seconds_cut_off(self) -> float:
        """For how long a live primary has been there, and no WAL has streamed from it."""
        member = self._member
        if not member.guidance.primary or member.observer.is_streaming:
            return 0
        since = max(self._primary_since, member.observer.streamed_at, member.postmaster.started_at)
        if (sample := member.observer.sample) and sample.has_apply_delay:
            # After a restart or a change of primary, it does not try to stream until it has replayed its own WAL.
            since = clock.now() if sample.is_delaying else max(since, member.observer.moved_at)
        return clock.now() - since

    def _check_limits(self) -> None:
        """A standby halts where its primary raised a limit past its own, and only a restart lets it go on."""
        member = self._member
        control = member.observer.read_control()
        if control and member.started_as is Role.REPLICA and member.postmaster.is_ready:
            short = [name for name, value in self._running_limits.items() if control.limits[name] > value]
            if short and not member.wants_restart:
                log.warning("restarting, since the primary raised %s", ", ".join(short))
                member.wants_restart = True
                member.changed.notify()
