"""Files in PGDATA that PostgreSQL did not make: people's notes, copies and links. Everything here blocks."""

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent.postgres.layout import STATE_INSIDE_DATA, Layout
from agent.postgres.locations import new_copy_name
from agent.system.files import rename_durably

log = logging.getLogger(__name__)
_MOST_ENTRIES = 10_000


def _entries(pgdata: Path) -> Iterator[Path]:
    """Everything but what lies in PostgreSQL's own directories, which may hold millions of files."""
    count = 0
    for directory, directories, files in os.walk(pgdata):
        if directory == str(pgdata):
            own = ("base", "global", STATE_INSIDE_DATA, "lost+found")
            directories[:] = [name for name in directories if name not in own and not name.startswith("pg_")]
        for name in sorted(directories + files):
            if (count := count + 1) > _MOST_ENTRIES:
                return
            yield Path(directory, name)


def unreadable(layout: Layout) -> list[Path]:
    """Returns the files that PostgreSQL cannot read.

    They make base backups, clones and rewinds from this member fail.
    """
    found = []
    for path in _entries(layout.pgdata):
        if path.exists() and not layout.account.may(os.R_OK | (os.X_OK if path.is_dir() else 0), path):
            found.append(path)
    return [path for path in found if path.exists()]


def links(pgdata: Path) -> dict[str, str]:
    """Each link's path in PGDATA, and its target. pg_basebackup leaves these out, and pg_rewind stops at them."""
    found = {}
    for path in _entries(pgdata):
        with suppress(OSError):
            found[str(path.relative_to(pgdata))] = os.readlink(path)
    found.pop("pg_wal", None)
    return found


def make_replaceable_for_rewind(layout: Layout) -> None:
    """Makes these files writable, or moves them aside.

    pg_rewind replaces them all, and failing half-way would ruin the data.
    """
    account, kept = layout.account, layout.set_aside / new_copy_name().replace("data", "files")
    for path in list(_entries(layout.pgdata)):
        with suppress(OSError):
            found = path.lstat()
            needed = os.R_OK | os.W_OK | (os.X_OK if stat.S_ISDIR(found.st_mode) else 0)
            if stat.S_ISLNK(found.st_mode) or account.may(needed, path):
                continue
            if found.st_uid == account.uid:
                path.chmod(found.st_mode | needed << 6)
                continue
            target = kept / path.relative_to(layout.pgdata)
            account.make_directory(layout.set_aside)
            account.make_directory(target.parent)
            rename_durably(path, target)
            log.warning("%s belongs to another user, and pg_rewind could not replace it; it is now %s", path, target)
    with suppress(OSError):
        kept.rmdir()
