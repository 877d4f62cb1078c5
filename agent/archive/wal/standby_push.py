"""Finds the WAL that a standby cluster's leader is to archive, since PostgreSQL runs no archiver in recovery.

Rejected: `archive_mode = always`. It needs a restart at each change of leader, and archives what was only received.
"""

import os
import shutil
from pathlib import Path

from agent.postgres.layout import Layout
from agent.postgres.timelines import History, history_name, segment_name
from agent.postgres.wal_files import WalFiles


def replayed_segments(history: History, start: int, replayed: int, size: int) -> list[str]:
    """The segments from `start` on that replay has left behind. Each equals the source's."""
    numbers = range(start // size, replayed // size)
    return [segment_name(history.timeline_of_segment(number, size), number, size) for number in numbers]


def history_files(history: History) -> list[str]:
    return [history_name(timeline) for timeline in (*dict(history.forks), history.timeline) if timeline > 1]


def copy_last_segment(layout: Layout, history: History, replayed: int, size: int) -> Path | None:
    """If the WAL ends in a shutdown checkpoint, makes a `.partial` file in pg_wal of the segment that holds it. Blocks.

    Nothing will fill that segment, and a site that follows this archive needs it to know that it has all the WAL.
    """
    files = WalFiles(layout.wal, history, size)
    if not replayed % size or not files.ends_in_shutdown(replayed):
        return None
    segment = files.path(replayed // size)
    draft, partial = segment.with_name(f"{segment.name}.draft"), segment.with_name(f"{segment.name}.partial")
    shutil.copyfile(segment, draft)
    # Past its end, a recycled segment holds older WAL.
    os.truncate(draft, replayed % size)
    os.truncate(draft, size)
    layout.account.own(draft)
    return draft.rename(partial)
