"""Made-up WAL, for the code that looks into segments."""

import struct

from agent.archive.wal.files import PAGE_BYTES, page_header_bytes

SYSTEM, SIZE, NAME, START = "7000000000000000001", 1 << 20, "000000010000000000000003", 3 << 20


def record(length, dice):
    return struct.pack("=I12xBB6x", length, 0, 10) + dice.randbytes(length - 24)


def paged(records, start=START, already_written=0):
    """Lays records out in pages as PostgreSQL does. The first record may have begun in the previous segment."""
    content = bytearray()
    for number, whole in enumerate(records):
        rest = whole[already_written:] if number == 0 else whole
        while rest:
            if len(content) % PAGE_BYTES == 0:
                header = struct.pack("=8xQI4xQI4x", start + len(content), len(rest) % len(whole), int(SYSTEM), SIZE)
                content += header[: page_header_bytes(len(content) % SIZE)]
            room = -len(content) % PAGE_BYTES
            content, rest = content + rest[:room], rest[room:]
        content += bytes(-len(content) % 8)
    return bytes(content)
