"""Inspects a data directory, and moves one into or out of PGDATA so that a kill at any instant loses nothing.

PGDATA may be a mount point, which cannot be renamed, so its entries are moved one by one. A directory in the
state directory marks a move as under way, and the next start finishes it.
"""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from agent.postgres import locations, wal_move
from agent.postgres.layout import Layout
from agent.system.files import rename_durably, sync_path, write_atomically
from agent.wire.errors import OperationalError

log = logging.getLogger(__name__)
_ARRIVING = "arriving"
_LEAVING = "leaving"
_LEAVING_AS = "leaving-as"
_OWN_TABLESPACES = "staging-made-its-tablespaces"
_DISCARDED = "discarded"


def major_version(pgdata: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((pgdata / "PG_VERSION").read_text().strip().partition(".")[0])
    return None


def entries(pgdata: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(pgdata) if name not in locations.NOT_DATA)
    except FileNotFoundError:
        return []


def is_standby(pgdata: Path) -> bool:
    return (pgdata / "standby.signal").exists()


def mark_as_standby(layout: Layout, pgdata: Path) -> None:
    if not is_standby(pgdata):
        (pgdata / "standby.signal").touch(0o600)
        layout.account.own(pgdata / "standby.signal")
        sync_path(pgdata)


def is_half_moved(layout: Layout) -> bool:
    return any((layout.state / name).exists() for name in (_ARRIVING, _LEAVING))


def is_moving(layout: Layout) -> bool:
    """Whether `finish_moving` has work to do before a server may start."""
    return is_half_moved(layout) or wal_move.is_due(layout)


def clear_staging(layout: Layout, *, makes_own_tablespaces: bool = False) -> None:
    """Empties the staging directory.

    Pass `makes_own_tablespaces` if all tablespaces of the next staged data will be new, so that they can be deleted
    along with it.
    """
    flag = layout.state / _OWN_TABLESPACES
    if flag.exists():
        locations.delete_tablespaces(layout.staging, major_version(layout.staging))
    locations.clear_staged(layout)
    with suppress(FileNotFoundError):
        shutil.rmtree(layout.staging)
    flag.touch() if makes_own_tablespaces else flag.unlink(missing_ok=True)
    layout.account.make_directory(layout.staging)
    sync_path(layout.state)


def move_in(layout: Layout) -> None:
    """Makes the staging directory PGDATA. It must be complete and synced."""
    rename_durably(layout.staging, layout.state / _ARRIVING)
    finish_moving(layout)


def move_out(layout: Layout) -> None:
    if entries(layout.pgdata):
        for location in locations.in_use(layout).values():
            locations.check_not_shared(layout, location)
            locations.check_not_served(location)
        write_atomically(layout.state / _LEAVING_AS, locations.new_copy_name().encode(), layout.account)
        layout.account.make_directory(layout.state / _LEAVING)
        sync_path(layout.state)
        finish_moving(layout)


def finish_moving(layout: Layout) -> None:
    arriving, leaving = layout.state / _ARRIVING, layout.state / _LEAVING
    if leaving.exists():
        _finish_leaving(layout, leaving)
    if arriving.exists():
        layout.account.make_directory(layout.pgdata)
        locations.move_staged_parts_in(layout, arriving)
        _move_entries(arriving, layout.pgdata, entries(arriving), version_first=False)
        arriving.rmdir()
        sync_path(layout.state)
        sync_path(layout.pgdata.parent)
    if wal_move.is_due(layout):
        wal_move.move(layout)


def _finish_leaving(layout: Layout, leaving: Path) -> None:
    pgdata, name_file = layout.pgdata, layout.state / _LEAVING_AS
    if not name_file.exists():
        write_atomically(name_file, locations.new_copy_name().encode(), layout.account)
    layout.account.make_directory(pgdata)
    # Moving a directory needs write permission on it, to update its `..`. Those without it move along with PGDATA
    # itself.
    stuck = [name for name in entries(pgdata) if _is_unwritable_directory(pgdata / name)]
    _move_entries(pgdata, leaving, [name for name in entries(pgdata) if name not in stuck], version_first=True)
    if stuck:
        try:
            rename_durably(pgdata, leaving / "other-users-files")
        except OSError as error:
            raise OperationalError(
                f"{pgdata / stuck[0]} belongs to another user and cannot be moved; move it away"
            ) from error
        layout.account.make_directory(pgdata)
    name = name_file.read_text()
    locations.set_parts_aside(layout, leaving, name, major_version(leaving))
    layout.account.make_directory(layout.set_aside)
    rename_durably(leaving, layout.set_aside / name)
    name_file.unlink()


def _is_unwritable_directory(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir() and not os.access(path, os.W_OK)


def _move_entries(source: Path, target: Path, names: list[str], *, version_first: bool) -> None:
    """PG_VERSION leaves first and arrives last, so that nobody can start a server on half a directory."""
    for name in sorted(names, key=lambda name: (name == "PG_VERSION") != version_first):
        if os.path.lexists(target / name):
            raise OperationalError(f"{target / name} is in the way of {source / name}; move one of them elsewhere")
        if name == "PG_VERSION":
            rename_durably(source / name, target / name)
        else:
            (source / name).rename(target / name)
    sync_path(target)
    sync_path(source)


def set_aside_copies(layout: Layout) -> list[Path]:
    return sorted(layout.set_aside.glob("data-*"))


def newest_set_aside(layout: Layout) -> list[Path]:
    """The newest copy, and its parts on other volumes."""
    copies = set_aside_copies(layout)[-1:]
    return copies + [part for copy in copies for part in locations.set_aside_parts(layout) if part.name == copy.name]


def discard_set_aside(layout: Layout) -> None:
    """The copies are renamed before they are deleted, so that a half-deleted one is never taken for a complete one."""
    if layout.set_aside.exists():
        rename_durably(layout.set_aside, layout.state / f"{_DISCARDED}-{locations.new_copy_name()}")
    locations.discard_set_aside_parts(layout)
    for discarded in layout.state.glob(f"{_DISCARDED}*"):
        shutil.rmtree(discarded, ignore_errors=True)
        if discarded.exists():
            log.warning("%s holds files of another user, which cannot be deleted; delete them as that user", discarded)
