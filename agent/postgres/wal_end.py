"""Finds where the WAL in a data directory ends, without starting a server and without changing a file.

After a crash the control file knows only the last checkpoint. pg_waldump reads on from there and checks each record.

Rejected: letting PostgreSQL recover first. It would write a checkpoint at the end that it finds, and a copy that
lacks WAL would then differ from its replicas on one timeline, which no rewind can mend.
"""

import hashlib
import os
import re
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

from agent.postgres import wal_directory
from agent.postgres.control_file import ClusterState, ControlFile
from agent.postgres.data_directory import is_standby
from agent.postgres.layout import Layout
from agent.postgres.programs import Programs
from agent.postgres.timelines import History, segment_name
from agent.system.children import Children
from agent.system.waiting import finish_in_thread
from agent.wire.lsn import format_lsn, parse_lsn

_PAGE = 8192
_PAGE_HEADER = 24
_FIRST_PAGE_HEADER = 40
_PAGE_ADDRESS = struct.Struct("=8xQ")
_RECORD_HEADER = struct.Struct("=I4xQBB6x")
_SWITCH_RECORD = (0, 0x40)
_LAST_GOOD_RECORD = re.compile(r"error in WAL record at ([0-9A-F]{1,8}/[0-9A-F]{1,8})")
_LEAST_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 5 << 20


@dataclass(frozen=True)
class WalEnd:
    history: History
    position: int
    """Includes the whole pages of a record that was cut short, since those may have been flushed and sent."""
    last_record: int = 0
    """Where the last complete record starts; 0 if none can be read."""
    last_header: bytes = b""
    """That record's header. It holds a checksum, so it tells this WAL from other WAL at the same position."""

    @property
    def is_reset(self) -> bool:
        """pg_resetwal leaves one record, further on than any before, with no record to precede it."""
        return bool(self.last_header) and _RECORD_HEADER.unpack(self.last_header)[1] == 0


@dataclass(frozen=True)
class WalFiles:
    """The segments of one history in a pg_wal directory, read by position."""

    directory: Path
    history: History
    segment_size: int

    def path(self, number: int) -> Path:
        timeline = self.history.timeline_of_segment(number, self.segment_size)
        return self.directory / segment_name(timeline, number, self.segment_size)

    def record_header(self, record: int) -> bytes:
        """Returns as much of the record's header as is on disk. A header may continue on the next page."""
        header, position = b"", record
        while (missing := _RECORD_HEADER.size - len(header)) and self._has_page(position):
            position = self._past_page_header(position)
            length = min(missing, _PAGE - position % _PAGE)
            header, position = header + self._read(position, length).ljust(length, b"\0"), position + length
        return header

    def digest_before(self, position: int) -> str | None:
        """Hashes the WAL from the start of the page up to `position`; None if that page is not on disk.

        It is also None at a segment boundary, because the padding after a WAL switch differs among members.
        """
        start = (position - 1) // _PAGE * _PAGE
        if position % self.segment_size == 0 or not self._has_page(start):
            return None
        start = self._past_page_header(start)
        return hashlib.sha256(self._read(start, position - start)).hexdigest()[:16] if position > start else None

    def end_after(self, record: int, *, is_zero_filled: bool) -> WalEnd:
        """Returns the end of WAL, given the last complete record.

        A primary zeroes the rest of a page (`is_zero_filled`), and a standby leaves old bytes there.
        """
        header = self.record_header(record)
        if len(header) < _RECORD_HEADER.size:
            return WalEnd(self.history, record)
        length, _, info, resource_manager = _RECORD_HEADER.unpack(header)
        end = self._end_of_record(record, length)
        if (resource_manager, info & 0xF0) == _SWITCH_RECORD:
            return WalEnd(self.history, end + -end % self.segment_size, record, header)
        following = self.record_header(end)
        length, previous, *_ = _RECORD_HEADER.unpack(following.ljust(_RECORD_HEADER.size, b"\0"))
        if previous == record or (is_zero_filled and len(following) < _RECORD_HEADER.size):
            page_ends = range(end - end % _PAGE + _PAGE, self._end_of_record(end, length), _PAGE)
            for page_end in page_ends:
                if not self._has_page(page_end - _PAGE):
                    break
                end = page_end
        return WalEnd(self.history, end, record, header)

    def _end_of_record(self, position: int, length: int) -> int:
        left = length + -length % 8
        while left:
            position = self._past_page_header(position)
            step = min(left, _PAGE - position % _PAGE)
            position, left = position + step, left - step
        return position

    def _past_page_header(self, position: int) -> int:
        if position % _PAGE:
            return position
        return position + (_PAGE_HEADER if position % self.segment_size else _FIRST_PAGE_HEADER)

    def _has_page(self, position: int) -> bool:
        """A page of a recycled segment still has the address of its earlier use."""
        start = position - position % _PAGE
        header = self._read(start, _PAGE_ADDRESS.size)
        return len(header) == _PAGE_ADDRESS.size and _PAGE_ADDRESS.unpack(header) == (start,)

    def _read(self, position: int, length: int) -> bytes:
        try:
            with self.path(position // self.segment_size).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), length, position % self.segment_size)
        except FileNotFoundError:
            return b""


def can_find_wal_end(programs: Programs) -> bool:
    """Some distributions ship pg_waldump in their contrib package."""
    return os.access(programs / "pg_waldump", os.X_OK)


async def find_wal_end(layout: Layout, control: ControlFile, programs: Programs, children: Children) -> WalEnd | None:
    """Returns None if the answer needs pg_waldump, and that is not installed."""
    files = await finish_in_thread(lambda: WalFiles(layout.wal, _newest_history(layout, control), control.segment_size))
    was_primary = not is_standby(layout.pgdata)
    last_record = control.checkpoint
    if control.state is not ClusterState.SHUT_DOWN or not was_primary:
        if not can_find_wal_end(programs):
            return None
        last_record = await _find_last_record(files, control.redo, layout, programs, children)
    if not last_record:
        return WalEnd(files.history, control.redo)
    return await finish_in_thread(lambda: files.end_after(last_record, is_zero_filled=was_primary))


def _newest_history(layout: Layout, control: ControlFile) -> History:
    """A standby may have received a later timeline than its control file knows of."""
    received = {timeline for timeline, _ in wal_directory.segments(layout.wal, control.segment_size).values()}
    for timeline in sorted(received, reverse=True) if is_standby(layout.pgdata) else ():
        history = wal_directory.read_history(layout.wal, timeline)
        if (history.end_of(control.timeline) or 0) >= max(control.checkpoint + 1, control.min_recovery_point):
            return history
    return wal_directory.read_history(layout.wal, control.timeline)


async def _find_last_record(files: WalFiles, start: int, layout: Layout, programs: Programs, children: Children) -> int:
    with tempfile.TemporaryDirectory(prefix="wal-", dir=layout.run) as directory:
        layout.account.own(Path(directory))
        names = await finish_in_thread(lambda: _link_segments(files, start, Path(directory)))
        if len(names) == 1:
            return 0
        finished = await children.run(
            [
                programs / "pg_waldump",
                "--quiet",
                "--path",
                directory,
                "--start",
                format_lsn(start),
                names[0],
                names[-1],
            ],
            timeout=_LEAST_SECONDS + len(names) * files.segment_size / _SLOWEST_BYTES_PER_SECOND,
            env={"LC_ALL": "C", "LANGUAGE": ""},
        )
    if finished.code != 1:
        finished.check()
    found = _LAST_GOOD_RECORD.search(finished.output)
    return parse_lsn(found[1]) if found else 0


def _link_segments(files: WalFiles, start: int, directory: Path) -> list[str]:
    """Links the segments under one timeline's names, followed by a segment of zeros.

    pg_waldump cannot follow a timeline switch, and waits 5 s for a missing file. At the zeros it stops, and names the
    last record that it could read.
    """
    names: list[str] = []
    number = start // files.segment_size
    while True:
        names.append(segment_name(files.history.timeline, number, files.segment_size))
        exists = files.path(number).exists() and files.path(number).stat().st_size == files.segment_size
        (directory / names[-1]).symlink_to(files.path(number) if exists else "/dev/zero")
        if not exists:
            return names
        number += 1
