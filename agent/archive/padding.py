"""The unused end of a segment that a WAL switch closed.

The primary fills it with zeros. A standby moves on as soon as it has the switch record, so if its stream is cut just
then, the rest of its file keeps whatever the recycled file held. Both files hold the same WAL.
"""

import os
import struct
from pathlib import Path

from agent.archive.store import CHUNK
from agent.archive.wal_files import PAGE_BYTES, page_contents
from agent.postgres.timelines import parse_segment_name

_PAGE_ADDRESS = struct.Struct("=8xQ")
_CONTINUED_BYTES = struct.Struct("=16xI")
# A record's header: its length, its kind and its resource manager.
_RECORD = struct.Struct("=I12xBB6x")
_SMALLEST_SEGMENT = 1 << 20
_SWITCH = (_RECORD.size, 0x40, 0)


def wal_length(descriptor: int, name: str) -> int:
    """Where the segment's switch record ends; the file's size if it has none."""
    size = os.fstat(descriptor).st_size
    start = parse_segment_name(name, size)[1] * size
    written = 0
    while written < size and _PAGE_ADDRESS.unpack(os.pread(descriptor, 16, written))[0] == start + written:
        written += PAGE_BYTES
    if not written:
        return size
    # The switch record ends in the last page that was written, and may begin in the one before.
    first = max(0, written - 2 * PAGE_BYTES)
    pages = os.pread(descriptor, written - first, first)
    contents = b"".join(page_contents(pages, first))
    end = _end_of_switch(contents, _CONTINUED_BYTES.unpack_from(pages)[0])
    return size if end is None else written - (len(contents) - end)


def _end_of_switch(contents: bytes, continued_bytes: int) -> int | None:
    offset = _aligned(continued_bytes)
    is_rest_of_switch = continued_bytes in (8, 16) and contents[offset - 8 : offset - 6] == bytes(_SWITCH[1:])
    if is_rest_of_switch and not any(contents[offset:]):
        return offset
    while offset + _RECORD.size <= len(contents):
        length, kind, manager = _RECORD.unpack_from(contents, offset)
        if (length, kind & 0xF0, manager) == _SWITCH:
            return offset + _RECORD.size
        if length < _RECORD.size:
            break
        offset += _aligned(length)
    return None


def _aligned(length: int) -> int:
    return (length + 7) & ~7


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
