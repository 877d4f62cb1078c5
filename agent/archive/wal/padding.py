"""Handles the padding that follows a WAL switch record, up to the end of the segment.

The primary fills it with zeros. A standby moves on as soon as it has the switch record, so if its stream is cut just
then, the rest of its file keeps whatever the recycled file held. Both files hold the same WAL.
"""

import os
from pathlib import Path

from agent.archive.storage.store import CHUNK
from agent.archive.wal.files import PAGE_BYTES, RECORD_HEADER, page_contents, page_header, record_offsets
from agent.postgres.timelines import parse_segment_name

_SMALLEST_SEGMENT = 1 << 20
_SWITCH = (RECORD_HEADER.size, 0x40, 0)


def wal_length(descriptor: int, name: str) -> int:
    """Where the segment's switch record ends; the file's size if it has none."""
    size = os.fstat(descriptor).st_size
    start = parse_segment_name(name, size)[1] * size
    written = 0
    while written < size and page_header(os.pread(descriptor, 24, written), 0)[0] == start + written:
        written += PAGE_BYTES
    if not written:
        return size
    # The switch record ends in the last page that was written, and may begin in the one before.
    first = max(0, written - 2 * PAGE_BYTES)
    pages = os.pread(descriptor, written - first, first)
    contents = b"".join(page_contents(pages, first))
    end = _end_of_switch(contents, page_header(pages, 0)[1])
    return size if end is None else written - (len(contents) - end)


def _end_of_switch(contents: bytes, continued_bytes: int) -> int | None:
    # The switch record may even have begun in the previous segment.
    is_rest_of_switch = continued_bytes in (8, 16) and contents[continued_bytes - 8 :].startswith(bytes(_SWITCH[1:]))
    if is_rest_of_switch and not any(contents[continued_bytes:]):
        return continued_bytes
    for offset in record_offsets(contents, continued_bytes):
        if (end := offset + RECORD_HEADER.size) <= len(contents):
            length, kind, manager = RECORD_HEADER.unpack_from(contents, offset)
            if (length, kind & 0xF0, manager) == _SWITCH:
                return end
    return None


def clear_padding(path: Path) -> None:
    """Makes the file equal to the primary's, for an outside tool that compares checksums. Blocks."""
    with open(path, "rb", buffering=0) as file:
        if (size := os.fstat(file.fileno()).st_size) < _SMALLEST_SEGMENT:
            return
        file.seek(length := wal_length(file.fileno(), path.name))
        if all(chunk == bytes(len(chunk)) for chunk in iter(lambda: file.read(CHUNK), b"")):
            return
    with open(path, "r+b") as writable:
        writable.seek(length)
        writable.writelines(bytes(min(CHUNK, size - offset)) for offset in range(length, size, CHUNK))
        writable.flush()
        os.fsync(writable.fileno())
