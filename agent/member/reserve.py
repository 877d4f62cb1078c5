"""Keeps a little of the volume back. PostgreSQL frees archived WAL at a checkpoint, and needs room to make one."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from agent.member.state import Member
from agent.postgres.layout import STATE_INSIDE_DATA, Layout
from agent.system.files import free_bytes

log = logging.getLogger(__name__)
_SEGMENTS = 2
_FREE_SEGMENTS_TO_SPARE_THEM = 6


def _reserve_file(layout: Layout) -> Path:
    """On the WAL's volume."""
    return (layout.wal / STATE_INSIDE_DATA if layout.wal.is_symlink() else layout.state) / "reserve"


def keep_reserve(member: Member) -> None:
    path, segment = _reserve_file(member.layout), member.observer.segment_size
    has_room = path.parent.exists() and free_bytes(path.parent) >= _FREE_SEGMENTS_TO_SPARE_THEM * segment
    if member.settings.archives and has_room and not path.exists():
        with suppress(OSError), path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, _SEGMENTS * segment)


def spend_reserve(member: Member) -> None:
    """Only once the backlog is archived; before that, new WAL would just fill the room."""
    path = _reserve_file(member.layout)
    if member.is_disk_full and path.exists() and not member.archive.status().pending_segments:
        log.warning("using the reserved space, so that PostgreSQL can start and free its archived WAL")
        path.unlink()
