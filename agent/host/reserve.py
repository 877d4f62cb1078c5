"""Keeps a little of the volume back. PostgreSQL frees archived WAL at a checkpoint, and needs room to make one."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from agent.postgres.layout import STATE_INSIDE_DATA, Layout
from agent.system.files import free_bytes

log = logging.getLogger(__name__)
_RESERVED_SEGMENTS = 2
_FREE_SEGMENTS_NEEDED = 6


def _reserve_file(layout: Layout) -> Path:
    """On the WAL's volume."""
    return (layout.wal / STATE_INSIDE_DATA if layout.wal.is_symlink() else layout.state) / "reserve"


def keep(layout: Layout, segment_size: int) -> None:
    path = _reserve_file(layout)
    has_room = path.parent.exists() and free_bytes(path.parent) >= _FREE_SEGMENTS_NEEDED * segment_size
    if has_room and not path.exists():
        with suppress(OSError), path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, _RESERVED_SEGMENTS * segment_size)


def release(layout: Layout) -> None:
    if (path := _reserve_file(layout)).exists():
        log.warning("using the reserved space, so that PostgreSQL can start and free its archived WAL")
        path.unlink()
