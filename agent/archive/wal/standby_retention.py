"""Keeps a failover from leaving a hole.

A standby marks all that it streams as archived. So a replica holds its WAL with a slot until its primary reports it
archived, and once promoted hands what the slot still holds to its own archiver.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable

from agent.archive.view import ArchiveView
from agent.archive.wal.backlog import Backlog
from agent.archive.wal.files import HEADER_BYTES, is_abandoned, is_segment, segment_fault
from agent.postgres.layout import Layout
from agent.postgres.postmaster import says_ready
from agent.postgres.session import Session
from agent.postgres.timelines import SKIPPED_TIMELINE, History, history_name, parse_segment_name
from agent.system.files import Record
from agent.system.waiting import finish_in_thread
from agent.wire.base import Model
from agent.wire.lsn import format_lsn, parse_lsn

log = logging.getLogger(__name__)

SLOT = "pgpodarchive"
_READ_SLOT = """
    SELECT CASE WHEN wal_status <> 'lost' THEN restart_lsn::text END AS held_from
    FROM pg_replication_slots WHERE slot_name = %s
"""
_DROP_SLOT = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s"
_CREATE_SLOT = "SELECT pg_create_physical_replication_slot(%s, true) WHERE pg_is_in_recovery()"
_ADVANCE_SLOT = """
    SELECT pg_replication_slot_advance(slot_name, wanted)
    FROM pg_replication_slots, least(%s::pg_lsn, pg_last_wal_replay_lsn()) AS wanted
    WHERE slot_name = %s AND restart_lsn < wanted AND pg_is_in_recovery()
"""


class Memory(Model):
    """What the archive remembers across restarts."""

    backfilled: tuple[str, int] | None = None
    """The system and the timeline whose predecessor's WAL was last handed to the archiver."""
    last_archived: tuple[str, float] | None = None
    last_archived_to: str | None = None
    """The built-in archive that took that file."""


def archived_up_to(view: ArchiveView) -> int:
    """The position before which a replica may take all WAL for archived."""
    last = view.upstream_last_archived
    # A primary that was once rewound may last have archived WAL that has since been left behind.
    if not (last and is_segment(last[:24]) and view.history) or is_abandoned(
        last[:24], view.history, view.segment_size
    ):
        return 0
    # A .backup file follows every segment before the one in its name.
    return (parse_segment_name(last, view.segment_size)[1] + is_segment(last)) * view.segment_size


def unoffered_timelines(history: History, backfilled: tuple[str, int] | None, system_id: str) -> list[int]:
    """Whose history files to hand to the archiver. A member does so once for each, not at every promotion."""
    done = backfilled[1] if backfilled and backfilled[0] == system_id else 1
    return [*(timeline for timeline, _ in history.forks[1:] if timeline > done), history.timeline]


class Keeper:
    def __init__(
        self,
        layout: Layout,
        session: Session,
        backlog: Backlog,
        memory: Callable[[], Record[Memory]],
        view: Callable[[], ArchiveView],
        *,
        archives: bool,
    ) -> None:
        self._layout = layout
        self._session = session
        self._backlog = backlog
        self._memory = memory
        self._view = view
        self._archives = archives
        self._tended_for: object = None

    async def tend(self) -> float | None:
        """Returns the seconds until it wants to run again."""
        view = self._view()
        if not (view.is_primary or view.is_following) or not (self._archives or self._has_slot()):
            self._tended_for = None
            self._session.close()
            return None
        if not says_ready(self._layout.pgdata):
            return 0.5
        if self._archives and view.is_following:
            # An idle replica is asked twice a minute.
            moment = view.upstream_last_archived, time.monotonic() // 30
            if moment != self._tended_for or not self._has_slot():
                await self._hold(view)
                self._tended_for = moment
            return 3
        self._tended_for = None
        try:
            if not self._archives:
                await self._session.query(_DROP_SLOT, [SLOT])
            elif view.history and view.system_id and view.history.timeline == await self._timeline():
                await self._backfill(view.system_id, view.history, view.segment_size)
            else:
                return 0.5
        finally:
            self._session.close()
        return None

    def _has_slot(self) -> bool:
        return (self._layout.pgdata / "pg_replslot" / SLOT).exists()

    async def _timeline(self) -> int:
        """Just after a promotion the view may still show the old one, and the slot must not go on its word."""
        [row] = await self._session.query("SELECT pg_walfile_name(pg_current_wal_lsn()) AS name")
        return int(row["name"][:8], 16)

    async def _held_from(self) -> int | None:
        rows = await self._session.query(_READ_SLOT, [SLOT])
        return parse_lsn(rows[0]["held_from"]) if rows and rows[0]["held_from"] else None

    async def _hold(self, view: ArchiveView) -> None:
        held_from = await self._held_from()
        if held_from is None:
            if self._has_slot():
                log.warning("the primary's unarchived WAL passed max_slot_wal_keep_size; a failover would leave a hole")
                await self._session.query(_DROP_SLOT, [SLOT])
            await self._session.query(_CREATE_SLOT, [SLOT])
        elif (archived := archived_up_to(view)) > held_from:
            await self._session.query(_ADVANCE_SLOT, [format_lsn(archived), SLOT])

    async def _backfill(self, system_id: str, history: History, size: int) -> None:
        memory = self._memory()
        if history.forks and memory.value.backfilled != (system_id, history.timeline):
            first = (await self._held_from() or 0) // size
            timelines = unoffered_timelines(history, memory.value.backfilled, system_id)
            names = [
                name
                for name in os.listdir(self._layout.wal)
                if is_segment(name) and first <= parse_segment_name(name, size)[1] < history.start // size
            ]
            await self.offer([*map(history_name, timelines), *names])
            memory.save(memory.value.model_copy(update={"backfilled": (system_id, history.timeline)}))
        if self._has_slot():
            await self._session.query(_DROP_SLOT, [SLOT])

    async def offer(self, names: Iterable[str]) -> None:
        """Has a primary archive those of these complete files that it holds."""
        view = self._view()

        def mark() -> list[str]:
            held = sorted(name for name in {*names} - {*self._backlog.ready()} if self._holds(name, view))
            self._backlog.mark_ready(held)
            return held

        if view.is_primary and (held := await finish_in_thread(mark)):
            log.info("archiving %d files that a predecessor may have missed, from %s", len(held), held[0])
            await self.wake_archiver()

    async def wake_archiver(self) -> None:
        """It would otherwise look only when the next segment is full, or in a minute."""
        try:
            await self._session.query("SELECT pg_reload_conf()")
        finally:
            self._session.close()

    def _holds(self, name: str, view: ArchiveView) -> bool:
        try:
            with open(self._layout.wal / name, "rb", buffering=0) as file:
                header, length = file.read(HEADER_BYTES), os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            return False
        if not is_segment(name):
            return not SKIPPED_TIMELINE.startswith(header)
        timeline, number = parse_segment_name(name, view.segment_size)
        is_on_history = view.history and view.history.timeline_of_segment(number, view.segment_size) == timeline
        return bool(is_on_history) and not segment_fault(name, header, length, view.system_id or "")
