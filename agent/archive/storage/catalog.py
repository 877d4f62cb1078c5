"""What an archive holds, and what follows from it: holes, windows, what to restore from and what may go.

No I/O. Everything is judged along one history, the newest. WAL and backups that it left behind restore nothing.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from agent.postgres.timelines import History, parse_segment_name, segment_name
from agent.wire.archive import Backup


class Runs:
    """A set of integers kept as ranges, so that a million segments in a row take no room."""

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self.ranges: list[range] = []
        for number in sorted(numbers):
            self.add(number)

    def add(self, number: int) -> None:
        if number in self:
            return
        first = last = bisect_right(self.ranges, number, key=lambda run: run.start)
        start, stop = number, number + 1
        if first and self.ranges[first - 1].stop == start:
            first -= 1
            start = self.ranges[first].start
        if last < len(self.ranges) and self.ranges[last].start == stop:
            stop = self.ranges[last].stop
            last += 1
        self.ranges[first:last] = [range(start, stop)]

    def __contains__(self, number: int) -> bool:
        index = bisect_right(self.ranges, number, key=lambda run: run.start)
        return index > 0 and number in self.ranges[index - 1]


@dataclass(frozen=True)
class Stretch:
    """Unbroken WAL, and the backups that can be restored with it, oldest first."""

    segments: range
    backups: tuple[Backup, ...]


@dataclass
class Catalog:
    segment_size: int
    history: History
    backups: list[Backup] = field(default_factory=list)
    """Complete ones, oldest first."""
    unfinished: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Records that cannot be read."""
    segments: dict[int, Runs] = field(default_factory=dict)
    histories: set[int] = field(default_factory=set)
    """The timelines whose history file is there."""
    recorded_end: str | None = None
    """A segment that is on record as archived."""
    partials: set[str] = field(default_factory=set)
    closing_times: dict[str, float | None] = field(default_factory=dict)

    def add_segment(self, name: str) -> None:
        timeline, number = parse_segment_name(name, self.segment_size)
        self.segments.setdefault(timeline, Runs()).add(number)

    def name_of(self, number: int) -> str:
        return segment_name(self.history.timeline_of_segment(number, self.segment_size), number, self.segment_size)

    def segments_of(self, backup: Backup) -> range:
        """The WAL without which the backup is no database at all."""
        return range(backup.start // self.segment_size, (backup.end - 1) // self.segment_size + 1)

    def backups_on_history(self) -> list[Backup]:
        return [
            backup
            for backup in self.backups
            if backup.timeline == self.history.timeline or backup.end <= (self.history.end_of(backup.timeline) or 0)
        ]

    def present(self) -> list[range]:
        """The numbers of the segments that are there under the name this history gives them."""
        found: list[range] = []
        first = 0
        for timeline, end in (*self.history.forks, (self.history.timeline, 1 << 64)):
            stop = end // self.segment_size
            for run in self.segments.get(timeline, Runs()).ranges:
                if part := range(max(run.start, first), min(run.stop, stop)):
                    joins = found and found[-1].stop == part.start
                    found.append(range(found.pop().start, part.stop) if joins else part)
            first = max(first, stop)
        return found

    def known_end(self) -> int:
        """Every segment below this number is known to have been written."""
        ends = [run.stop for run in self.present()[-1:]]
        ends += [self.segments_of(backup).stop for backup in self.backups_on_history()]
        if self.recorded_end:
            number = parse_segment_name(self.recorded_end, self.segment_size)[1]
            ends += [number + 1] if self.name_of(number) == self.recorded_end else []
        return max([*ends, self.history.start // self.segment_size])

    def holes(self) -> list[range]:
        """Since the oldest backup."""
        starts = [self.segments_of(backup).start for backup in self.backups_on_history()]
        if not starts:
            return []
        holes, position, end = [], min(starts), self.known_end()
        for run in (*self.present(), range(end, end)):
            if run.start > position:
                holes.append(range(position, run.start))
            position = max(position, run.stop)
        return holes

    def missing_names(self) -> Iterator[str]:
        return (self.name_of(number) for hole in self.holes() for number in hole)

    def stretches(self) -> list[Stretch]:
        stretches = []
        for run in self.present():
            needs = ((backup, self.segments_of(backup)) for backup in self.backups_on_history())
            if backups := tuple(backup for backup, wal in needs if run.start <= wal.start and wal.stop <= run.stop):
                stretches.append(Stretch(range(self.segments_of(backups[0]).start, run.stop), backups))
        return stretches

    def restorable_backups(self) -> list[Backup]:
        return [backup for stretch in self.stretches() for backup in stretch.backups]

    def reaches_the_end(self) -> bool:
        return any(stretch.segments.stop >= self.known_end() for stretch in self.stretches())

    def expired(self, horizon: float) -> tuple[list[str], int]:
        """The backups that no restore to `horizon` or later needs, and the first segment that one does."""
        restorable = self.restorable_backups()
        anchor = next((backup for backup in reversed(restorable) if backup.finished <= horizon), None)
        # A record that cannot be read may be of a backup that needs any of it.
        if self.problems or not restorable:
            return [], 0
        given_up = [name for name in self.unfinished if name < restorable[-1].id]
        if anchor is None:
            return given_up, 0
        old = [backup for backup in self.backups if backup.finished < anchor.finished]
        first_needed = min(self.segments_of(backup).start for backup in self.backups if backup not in old)
        return [*given_up, *(backup.id for backup in old)], first_needed
