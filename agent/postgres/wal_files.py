"""Reads page and record headers in pg_wal, by position."""

import hashlib
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from agent.postgres.timelines import History, segment_name

_PAGE = 8192
_PAGE_HEADER = 24
_FIRST_PAGE_HEADER = 40
_PAGE_ADDRESS = struct.Struct("=8xQ")
_RECORD_HEADER = struct.Struct("=I4xQBB6x")
_SWITCH_RECORD = (0, 0x40)
# Its length, its kind and its resource manager, which are the same from PostgreSQL 14 to 18.
_SHUTDOWN_RECORD = (114, 0, 0)
_LONGEST_RECORD = 1 << 30


@dataclass(frozen=True)
class WalEnd:
    history: History
    position: int
    """Includes the whole pages of a record that was cut short, since those may have been flushed and sent."""
    last_record: int = 0
    """Where the last complete record starts; 0 if none can be read."""
    last_header: bytes = b""
    """That record's header. It holds a checksum, so it tells this WAL from other WAL at the same position."""
    has_gap: bool = False
    """A crashed primary's WAL goes on after this, but cannot be read: it is damaged, or was written only in part."""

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

    def has_record_at(self, position: int) -> bool:
        return _is_header_at(position, self.record_header(position))

    def is_record_incomplete(self, record: int, received: int) -> bool:
        """Whether what lies between the two may be the beginning of a record, of which the rest is yet to come."""
        header = self.record_header(record)
        if received < self._end_of_record(record, _RECORD_HEADER.size) or not header.strip(b"\0"):
            return True
        return _is_header_at(record, header) and received < self._end_of_record(
            record, _RECORD_HEADER.unpack(header)[0]
        )

    def ends_in_shutdown(self, end: int) -> bool:
        """Whether the record that ends there is a shutdown checkpoint. A page header may lie within it."""
        length = _SHUTDOWN_RECORD[0]
        for page_header in (0, _PAGE_HEADER, _FIRST_PAGE_HEADER):
            start = end - (length + -length % 8) - page_header
            header = self.record_header(start)
            if _is_header_at(start, header) and self._end_of_record(start, length) == end:
                found, _, info, resource_manager = _RECORD_HEADER.unpack(header)
                if (found, info & 0xF0, resource_manager) == _SHUTDOWN_RECORD:
                    return True
        return False

    def has_anything_after(self, position: int) -> bool:
        """On a primary, which zeroes the rest of a page. It looks as far as the first page of the next segment."""
        rest_of_page = -position % _PAGE
        if self._read(position, rest_of_page).strip(b"\0"):
            return True
        next_segment = position - position % self.segment_size + self.segment_size
        return any(self._has_page(page) for page in range(position + rest_of_page, next_segment + 1, _PAGE))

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


def _is_header_at(position: int, header: bytes) -> bool:
    """Other bytes than a record's header hardly ever point to a record just before them."""
    if len(header) < _RECORD_HEADER.size:
        return False
    length, previous, *_ = _RECORD_HEADER.unpack(header)
    is_linked = previous > 0 and previous % 8 == 0 and 0 < position - previous <= _LONGEST_RECORD
    return bool(is_linked and _RECORD_HEADER.size <= length <= _LONGEST_RECORD)
