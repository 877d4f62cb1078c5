"""The member as the rest of the agent sees it: give it an intent and guidance, and read what it is doing."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

from agent.archive.view import ArchiveView
from agent.member.guidance import Guidance
from agent.member.interfaces import Host, StateStore, StoredRecord
from agent.member.live_settings import LiveSettings
from agent.member.observer import PostgresObserver
from agent.member.warnings import Warnings
from agent.rules.divergence import history_of
from agent.rules.intent import Intent
from agent.rules.replication import ReplicationSettings, slot_name
from agent.settings.model import Settings
from agent.settings.secrets import Secrets
from agent.system import clock, randomness
from agent.system.waiting import Notifier
from agent.wire.peer import Report
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
_RECORD_SECONDS = 10
_WATCHDOG_MARGIN = 0.2
_KILLING_SECONDS = 0.2


def new_mark() -> str:
    """Sorts by time, so that of two primaries on one timeline the later wins."""
    return f"{clock.wall_time_ns():x}-{randomness.hex_id(8)}"


def stored_intent(state: StateStore) -> StoredRecord[Intent]:
    return state.open("intent.json", Intent())


class Member:
    def __init__(self, settings: Settings, secrets: Secrets, host: Host) -> None:
        self.settings = settings
        self.secrets = secrets
        self.host = host
        self.data = host.data
        self.database = host.database
        self.session = randomness.hex_id()
        self.lock_id = host.state.lock_id
        self.changed = Notifier()
        self.deadline_moved = Notifier()
        self.server_spoke = Notifier()
        """Rung by log records that say replication or recovery has changed."""
        self._intent = stored_intent(host.state)
        self.guidance = Guidance(synchronous_replicas=settings.synchronous_replicas)
        self.warnings = Warnings()
        self.live = LiveSettings(settings, host.state)
        self.postmaster = host.postmaster
        self.postmaster.changed.listen(self.changed.notify)
        self.postmaster.logged.listen(self.server_spoke.notify)
        self.observer = PostgresObserver(host.data, host.postmaster, host.database, self.changed.notify)
        self.archive = host.open_archive(self._archive_view, self.changed)
        self.archive.parameters_changed.listen(self.configure)
        self.warnings.add_source(self.archive.warnings)

        self.primary_report: Report | None = None
        """The last report of `guidance.primary`."""
        self.primary_heard_at = 0.0
        self.started_as: Role | None = None
        """A standby counts as a primary from the moment it is told to promote."""
        self.activity: tuple[Phase, str] | None = None
        """From the start of a step until the server is ready again, or the loop rests."""
        self.progress: float | None = None
        self.failure: str | None = None
        """Why the last step, or the last server, failed."""
        self.beyond_repair: str | None = None
        """Why the data must be cloned again."""
        self.has_caught_up = False
        self.wants_restart = False
        self.is_terminating = False
        """A signal has come. The server may still run, until its role is handed over."""
        self.is_stopping = False
        self.stop_deadline = math.inf
        self.lease_deadline = math.inf
        """When writes must stop unless the Lease is renewed. It also bounds a shutdown, after consent has ended."""
        self.hurry_until = 0.0
        """Just after a change of primary, a standby tries to connect more often."""
        self.restarts = 0
        self.crashes_in_a_row = 0
        self.failed_starts = 0
        """Crashes and failed steps in a row that a full disk does not explain."""
        self.limit_overrides: dict[str, int] = {}
        self.pending_restart: dict[str, bool] = {}
        """Settings that wait for a restart, and whether each is a shared limit being lowered."""
        self.pending_agent_restart: list[str] = []
        """Edited settings that wait for a restart of the pod."""
        self.size_bytes = 0

    @property
    def intent(self) -> Intent:
        return self._intent.value

    def intend(self, intent: Intent) -> None:
        """Counts at once, so that stopping writes needs no disk. See `record_intent`."""
        before = self.intent
        self._intent.save(intent)
        if intent == before:
            return
        if intent.role and (intent.role, intent.upstream) != (before.role, before.upstream):
            log.info("this member is to be the %s", f"replica of {intent.upstream}" if intent.upstream else intent.role)
        if intent.role is not Role.PRIMARY:
            self.guidance = dataclasses.replace(self.guidance, writes_until=0)
        self.changed.notify()

    async def record_intent(self, timeout: float = _RECORD_SECONDS) -> None:
        """Waits until the intent is on disk, as it must be before a step or a reply relies on it."""
        await self._intent.flush(timeout)

    def guide(self, **changes: Any) -> None:
        guidance = dataclasses.replace(self.guidance, **changes)
        if guidance != self.guidance:
            self.guidance = guidance
            self.changed.notify()

    def prolong(self, lease_deadline: float, writes_until: float) -> None:
        """A renewal in good time concerns the dead man alone, and need not wake everyone."""
        is_routine = self.has_consent and writes_until >= self.guidance.writes_until
        has_moved, self.lease_deadline = lease_deadline != self.lease_deadline, lease_deadline
        if is_routine:
            self.guidance = dataclasses.replace(self.guidance, writes_until=writes_until)
        else:
            self.guide(writes_until=writes_until)
        if has_moved:
            self.deadline_moved.notify()

    def wait_for(self, phase: Phase, reason: str) -> None:
        if (phase, reason) != self.guidance.waiting:
            log.log(logging.ERROR if phase is Phase.FAILED else logging.INFO, "%s", reason)
            self.guide(waiting=(phase, reason))

    def announce(self, phase: Phase, reason: str, progress: float | None = None) -> None:
        self.progress = progress
        if (phase, reason) != self.activity:
            self.activity = phase, reason
            log.info("%s: %s", phase, reason)
            self.changed.notify()

    @property
    def has_consent(self) -> bool:
        guidance = self.guidance
        return clock.now() < guidance.writes_until and not (guidance.may_only_found and self.observer.control)

    @property
    def watchdog_deadline(self) -> float:
        return self.lease_deadline + self.settings.lease_duration * _WATCHDOG_MARGIN

    @property
    def may_write(self) -> bool:
        """It takes writes, or could begin to without asking anyone."""
        # A process that the watchdog has killed lingers while it waits for a stalled disk, but never runs again.
        is_killed = clock.now() > self.watchdog_deadline + _KILLING_SECONDS
        is_writable = self.started_as is Role.PRIMARY and self.postmaster.is_alive and not is_killed
        return is_writable or (self.intent.wants_writes and self.has_consent and not self.is_stopping)

    @property
    def is_disk_full(self) -> bool:
        observer = self.observer
        is_replica = self.intent.role is Role.REPLICA
        return self.data.is_full(observer.segment_size, has_data=observer.control is not None, is_replica=is_replica)

    def show_progress(self, progress: float) -> None:
        self.progress = progress

    def describe(self) -> tuple[Phase, str | None]:
        """The phase and its reason, as far as they are known without asking the server."""
        if self.is_terminating:
            return Phase.STOPPING, "the agent was told to stop"
        if self.intent.is_fenced and not self.postmaster.process:
            return Phase.FENCED, "PostgreSQL is kept down; `pgpod unfence` lets it run again"
        if self.failure and self.is_disk_full:
            return (
                Phase.DISK_FULL,
                f"a volume of the data is full; PostgreSQL resumes once there is room ({self.failure})",
            )
        if self.failure:
            return Phase.FAILED, self.failure
        if self.activity:
            return self.activity
        waiting = self.guidance.waiting
        if self.postmaster.is_ready:
            return waiting if waiting and waiting[0] is Phase.FAILED else (Phase.RUNNING, None)
        return waiting or (Phase.STARTING, "PostgreSQL is about to start")

    def configure(self) -> None:
        if self.render(self.postmaster.reload):
            self.postmaster.reload()

    def render(self, reload: Callable[[], object] | None = None) -> bool:
        return self.host.config.write(self.live.config, *self.role_parameters(), reload)

    def role_parameters(self) -> tuple[ReplicationSettings, dict[str, str]]:
        guidance, name = self.guidance, self.settings.name
        wanted = ReplicationSettings(
            guidance.synchronous_replicas, guidance.voters if guidance.synchronous_replicas else ()
        )
        if self.intent.role is not Role.REPLICA:
            return wanted, self.archive.parameters()
        if source := guidance.donor if guidance.is_detached else guidance.upstream:
            is_unproven = source.is_synchronous and self.observer.timeline < source.timeline
            wanted = dataclasses.replace(
                wanted,
                endpoints=source.endpoints,
                ips=source.ips,
                application_name=f"(older timeline) {name}" if is_unproven else name,
                slot="" if guidance.is_detached else slot_name(name),
            )
        wanted = dataclasses.replace(
            wanted,
            retries_quickly=guidance.is_detached or clock.now() < self.hurry_until,
            ignores_archive=guidance.is_detached,
            ignores_apply_delay=self.must_replay_everything,
        )
        return wanted, self.archive.parameters()

    @property
    def must_replay_everything(self) -> bool:
        """During a promotion. A member that is no candidate keeps its delay, its pause and its queries."""
        return self.guidance.is_detached and (self.guidance.is_claiming or self.settings.candidate)

    @property
    def has_reset_wal(self) -> bool:
        return self.observer.wal_end is not None and self.observer.wal_end.is_reset

    @property
    def has_left_recovery_unasked(self) -> bool:
        """PostgreSQL removes standby.signal before its new timeline shows anywhere."""
        if self.started_as is not Role.REPLICA or not self.postmaster.process:
            return False
        return self.observer.was_primary or (self.observer.control is not None and not self.data.is_standby())

    def note_failed_start(self) -> None:
        self.failed_starts = 0 if self.is_disk_full else self.failed_starts + 1

    @property
    def lost_wal(self) -> tuple[int, int] | None:
        """See `Intent.lost_wal`; None once the data has come that far again, or was rewound or replaced."""
        lost, place = self.intent.lost_wal, self.observer.position
        if not lost or not place or not self.intent.led_timeline:
            return None
        sample = None if self.intent.has_stray_wal else self.observer.sample
        return None if sample and place.history.timeline >= lost[0] and sample.position >= lost[1] else lost

    def note_start(self, role: Role) -> None:
        self.started_as = role
        if role is Role.PRIMARY:
            self.observer.wal_end = None

    def _archive_view(self) -> ArchiveView:
        postmaster, primary, place = self.postmaster, self.primary_report, self.observer.position
        is_following = self.started_as is Role.REPLICA and postmaster.is_alive
        is_changing = (
            self.guidance.is_detached or self.guidance.is_claiming or (postmaster.is_stopping and is_following)
        )
        is_replica = self.intent.role is Role.REPLICA
        return ArchiveView(
            system_id=self.observer.system_id,
            segment_size=self.observer.segment_size,
            history=history_of(primary) if primary else place.history if place and not is_replica else None,
            is_primary=self.observer.was_primary and postmaster.is_ready and self.started_as is Role.PRIMARY,
            is_following=is_following,
            may_fetch=is_replica and not is_changing,
            upstream_last_archived=primary.last_archived if primary else None,
            has_stray_wal=self.intent.has_stray_wal or self.has_left_recovery_unasked,
        )
