"""Reads back everything that a restore could need, and says what is wrong with it. Blocks."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice

from pydantic import Field

from agent.archive.storage.catalog import Catalog
from agent.archive.storage.catalog_cache import read_catalog, windows_of
from agent.archive.storage.compression import CorruptFile
from agent.archive.storage.repository import Repository
from agent.archive.storage.store import MissingFile
from agent.archive.wal.destinations import PARALLEL
from agent.postgres.timelines import history_name, parse_segment_name
from agent.wire.archive import Window
from agent.wire.base import InternalModel

Read = Callable[[], Iterator[bytes]]


class VerificationResult(InternalModel):
    archive: str
    backups: int
    """How many were read."""
    segments: int
    """How many were read."""
    windows: list[Window] = Field(default_factory=list)
    """What can be restored with the files that passed the check, oldest first."""
    problems: list[str] = Field(default_factory=list)


def verify(repository: Repository, on_progress: Callable[[int, int], None]) -> VerificationResult:
    repository = repository.with_long_retries()
    catalog = read_catalog(repository)
    backups = catalog.backups_on_history()
    first = min((catalog.segments_of(backup).start for backup in backups), default=catalog.known_end())
    names = [catalog.name_of(number) for run in catalog.present() for number in run if number >= first]
    reads: dict[str, Read] = {backup.id: partial(repository.read_backup_data, backup) for backup in backups}
    reads |= {name: partial(repository.read_wal, name) for name in names}
    if catalog.history.forks:
        name = history_name(catalog.history.timeline)
        reads[name] = partial(repository.read_wal, name)
    damage = _read_all(reads, on_progress)
    # Retention on the primary may have deleted files during the check, and those are not problems.
    kept = read_catalog(repository) if damage else catalog
    needed_from = min((kept.segments_of(backup).start for backup in kept.backups_on_history()), default=first)
    expired = {backup.id for backup in backups if backup not in kept.backups}
    expired |= {name for name in damage if name in names and _number(name, catalog) < needed_from}
    problems = [*catalog.problems, *(message for what, message in damage.items() if what not in expired)]
    problems += [_describe(hole, catalog) for hole in catalog.holes()]
    if not backups:
        problems.append("there is no base backup to restore from; take one with `pgpod backup`")
    intact = replace(catalog, backups=[backup for backup in backups if backup.id not in damage], segments={})
    for name in names:
        if name not in damage:
            intact.add_segment(name)
    for window in intact.recovery_windows():
        last = intact.name_of(window.segments[-1])
        intact.closing_times[last] = repository.closing_time(last)
    return VerificationResult(
        archive=repository.url, backups=len(backups), segments=len(names), windows=windows_of(intact), problems=problems
    )


def _number(name: str, catalog: Catalog) -> int:
    return parse_segment_name(name, catalog.segment_size)[1]


def _read_all(reads: dict[str, Read], on_progress: Callable[[int, int], None]) -> dict[str, str]:
    damage, rest, done = {}, iter(reads), 0
    with ThreadPoolExecutor(PARALLEL) as pool:
        while batch := list(islice(rest, 4 * PARALLEL)):
            for what, fault in zip(batch, pool.map(_read_error, [reads[what] for what in batch]), strict=True):
                done += 1
                on_progress(done, len(reads))
                if fault:
                    damage[what] = fault
    return damage


def _read_error(read: Read) -> str | None:
    try:
        for _ in read():
            pass
    except (CorruptFile, MissingFile) as error:
        return str(error)
    return None


def _describe(hole: range, catalog: Catalog) -> str:
    if len(hole) == 1:
        return f"the segment {catalog.name_of(hole[0])} is missing"
    return f"the {len(hole)} segments from {catalog.name_of(hole[0])} to {catalog.name_of(hole[-1])} are missing"
