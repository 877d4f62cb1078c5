"""Reads an archive's catalog, and keeps the running agent's copy of it fresh."""

import asyncio
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from agent.archive.storage.catalog import Catalog, Runs, Stretch
from agent.archive.storage.compression import Corrupt
from agent.archive.storage.origin import INITDB, origin_of
from agent.archive.storage.repository import Repository
from agent.archive.storage.store import Store, open_store
from agent.archive.storage.threads import Threads
from agent.archive.view import ArchiveView
from agent.archive.wal.files import is_history, is_segment
from agent.postgres.timelines import History, parse_segment_name
from agent.system.account import Account
from agent.wire.archive import Backup, Window
from agent.wire.base import rfc3339
from agent.wire.errors import OperationalError
from agent.wire.lsn import format_lsn

_USUAL_SEGMENT_SIZE = 16 << 20
_LISTING_SECONDS = 600


def read_catalog(
    repository: Repository,
    segment_size: int | None = None,
    history: History | None = None,
    known: Mapping[str, Backup] | None = None,
) -> Catalog:
    """Blocks. Backups are listed before WAL, so that a backup which ends meanwhile does not seem to lack its WAL."""
    backups, unfinished, problems = [], [], []
    for backup_id in repository.backup_ids():
        try:
            if backup := (known or {}).get(backup_id) or repository.backup(backup_id):
                backups.append(backup)
            else:
                unfinished.append(backup_id)
        except Corrupt as error:
            problems.append(str(error))
    backups.sort(key=lambda backup: backup.finished)
    segment_size = segment_size or (backups[-1].segment_size if backups else _USUAL_SEGMENT_SIZE)
    catalog = Catalog(segment_size, history or History(1), backups, unfinished, problems)
    numbers: defaultdict[int, array[int]] = defaultdict(lambda: array("Q"))
    try:
        catalog.recorded_end = repository.recorded_end()
    except Corrupt as error:
        problems.append(str(error))
    for name in repository.wal_names():
        if is_segment(name):
            timeline, number = parse_segment_name(name, segment_size)
            numbers[timeline].append(number)
        elif is_history(name):
            catalog.histories.add(int(name[:8], 16))
        elif name.endswith(".partial"):
            catalog.partials.add(name)
    catalog.segments.update({timeline: Runs(found) for timeline, found in numbers.items()})
    timelines = {*catalog.histories, *numbers, *(backup.timeline for backup in backups)}
    timelines |= {int(catalog.recorded_end[:8], 16)} if catalog.recorded_end else set()
    if later := sorted((timeline for timeline in timelines if timeline > catalog.history.timeline), reverse=True):
        catalog.history = _owners_history(repository, later, history)
    for stretch in catalog.stretches():
        last = catalog.name_of(stretch.segments[-1])
        catalog.closing_times[last] = repository.closing_time(last)
    return catalog


def _owners_history(repository: Repository, newest_first: list[int], known: History | None) -> History:
    """A copy that runs the first release ignores the owner, and may have added timelines of its own.

    A timeline whose history file is gone is an error here, and not the end of an older one.
    """
    owner = repository.owner(unless_corrupt=True)[1]
    for timeline in newest_first:
        if not owner or origin_of(repository.history_text(timeline)) == owner.origin:
            return repository.history(timeline)
    # A cluster that has just adopted the archive has yet to add its own timeline.
    return known or repository.history(1 if owner and owner.origin == INITDB else newest_first[0])


def span_of(catalog: Catalog, stretch: Stretch) -> tuple[float, float]:
    """The first and the last moment that are sure to be restorable."""
    closed = catalog.closing_times.get(catalog.name_of(stretch.segments[-1]))
    # Rounded as it is shown, so that the end of a window is a valid target.
    closed = datetime.fromtimestamp(closed or 0, UTC).timestamp()
    return stretch.backups[0].finished, max(closed, stretch.backups[-1].finished)


def windows_of(catalog: Catalog) -> list[Window]:
    return [
        Window(
            from_time=rfc3339(span_of(catalog, stretch)[0]),
            to_time=rfc3339(span_of(catalog, stretch)[1]),
            from_lsn=stretch.backups[0].end_lsn,
            to_lsn=format_lsn(stretch.segments.stop * catalog.segment_size),
        )
        for stretch in catalog.stretches()
    ]


class Surveyor:
    """Between listings the catalog learns from this member's own pushes."""

    def __init__(self, url: str, owner: Account, view: Callable[[], ArchiveView]) -> None:
        self.url = url
        self.catalog: Catalog | None = None
        self._is_remote = url.startswith("s3://")
        self._owner = owner
        self._view = view
        self._store: Store | None = None
        self._threads = Threads(2)
        self._turn = asyncio.Lock()
        self._listed_at = -float("inf")
        self._listing_seconds = 0.0
        self._pushed_meanwhile: list[tuple[str, float | None]] | None = None

    def repository(self, system_id: str | None) -> Repository:
        """Call it in a thread: the first call may import obstore."""
        if not system_id:
            raise OperationalError("this member has no data yet")
        self._store = self._store or open_store(self.url, self._owner)
        return Repository(self._store, system_id)

    @property
    def is_stale(self) -> bool:
        """Listing takes at most a five-hundredth of the time, and less where each request is paid for."""
        shortest = 60 if self._is_remote else 10
        return time.monotonic() - self._listed_at > max(shortest, 500 * self._listing_seconds)

    async def fresh(self, *, or_recent: bool = False) -> Catalog:
        """A catalog listed after this call began; or one so recent that listing again would be a waste."""
        oldest = time.monotonic() - (20 * self._listing_seconds if or_recent else 0)
        async with self._turn:
            if self.catalog is None or self._listed_at < oldest:
                self.catalog = await self._list()
            return self.catalog

    async def _list(self) -> Catalog:
        view, started = self._view(), time.monotonic()
        known = {backup.id: backup for backup in self.catalog.backups} if self.catalog and self._is_remote else {}
        self._pushed_meanwhile = []
        try:
            catalog = await self._threads.run(
                lambda: read_catalog(self.repository(view.system_id), view.segment_size, view.history, known),
                _LISTING_SECONDS,
            )
            for name, closed in self._pushed_meanwhile:
                _note(catalog, name, closed)
        finally:
            self._pushed_meanwhile = None
        self._listed_at, self._listing_seconds = started, min(time.monotonic() - started, 7)
        return catalog

    def note_pushed(self, name: str, closed: float | None) -> None:
        if is_history(name) and self.catalog:
            self.catalog.histories.add(int(name[:8], 16))
        if not is_segment(name):
            return
        if self._pushed_meanwhile is not None:
            self._pushed_meanwhile.append((name, closed))
        if self.catalog:
            history = self._view().history
            if history and history.timeline > self.catalog.history.timeline:
                self.catalog.history = history
            _note(self.catalog, name, closed)


def _note(catalog: Catalog, name: str, closed: float | None) -> None:
    catalog.add_segment(name)
    catalog.closing_times[name] = closed
    ends = {catalog.name_of(run[-1]) for run in catalog.present()}
    catalog.closing_times = {last: time for last, time in catalog.closing_times.items() if last in ends}
