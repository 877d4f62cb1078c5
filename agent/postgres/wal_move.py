"""Moves the WAL of existing data to PGPOD_WAL_DIR while the server is down. Blocks.

The WAL is copied first. A link in the state directory then says that the copy is whole, and from there on a move that
was cut short is finished, whatever the setting has become.
"""

import logging
import os
import shutil
from contextlib import suppress

from agent.postgres import locations
from agent.postgres.control_file import read_control_file
from agent.postgres.layout import Layout, mount_point_of
from agent.settings.values import format_size
from agent.system.files import free_bytes, rename_durably, sync_path
from agent.wire.errors import OperationalError

log = logging.getLogger(__name__)
_ARRIVING = "wal-arriving"
_LEAVING = "wal-leaving"


def is_due(layout: Layout) -> bool:
    if (layout.state / _ARRIVING).is_symlink():
        return True
    if not layout.wal_dir or not (layout.pgdata / "PG_VERSION").exists():
        return False
    with suppress(OSError):
        if layout.wal.readlink() == layout.wal_dir:
            return False
    with suppress(OSError):
        return not layout.wal.samefile(layout.wal_dir)
    return os.path.isdir(layout.wal)


def relink_remounted(layout: Layout) -> None:
    """Only updates the link if the same WAL volume is now mounted at another path."""
    if layout.wal_dir and not layout.wal.exists() and not (layout.state / _ARRIVING).is_symlink():
        control = read_control_file(layout.pgdata)
        if control and locations.wal_system_id(layout.wal_dir) == control.system_id:
            locations.check_not_shared(layout, layout.wal_dir)
            locations.check_not_served(layout.wal_dir)
            locations.point_link(layout, layout.wal, layout.wal_dir)


def move(layout: Layout) -> None:
    arriving, leaving = layout.state / _ARRIVING, layout.state / _LEAVING
    if not arriving.is_symlink():
        _copy(layout)
    staged = arriving.readlink()
    location = staged.parent.parent
    if staged.exists():
        locations.move_all(sorted(staged.iterdir()), location)
        staged.rmdir()
    if not location.is_dir():
        raise OperationalError(f"the WAL was being moved to {location}, which is gone; mount that volume again")
    if layout.wal.exists() and not layout.wal.samefile(location):
        if layout.wal.is_symlink():
            locations.point_link(layout, leaving, layout.wal.resolve())
        else:
            rename_durably(layout.wal, leaving)
    locations.point_link(layout, layout.wal, location)
    for path in locations.wal_entries(leaving):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if leaving.is_symlink():
        leaving.unlink()
    shutil.rmtree(leaving, ignore_errors=True)
    arriving.unlink()
    sync_path(layout.state)
    log.info("the WAL is now in %s", location)


def _copy(layout: Layout) -> None:
    old, new, control = layout.wal.resolve(), layout.wal_dir, read_control_file(layout.pgdata)
    assert new
    if old.is_relative_to(os.path.realpath(new)) or new.resolve().is_relative_to(old):
        raise OperationalError(
            f"the WAL is in {old}, and cannot move into or out of itself; set PGPOD_WAL_DIR to {old}"
        )
    if not layout.wal.is_symlink() and mount_point_of(old) == old:
        raise OperationalError(f"a volume is mounted at {old}, so the WAL cannot move; unset PGPOD_WAL_DIR")
    log.info("moving the WAL from %s to %s", old, new)
    staged = locations.stage_wal(layout, control.system_id if control else None)
    assert staged
    if (size := locations.part_bytes(layout.wal, None)) > (free := free_bytes(staged)):
        raise OperationalError(
            f"the WAL takes {format_size(size)}, and PGPOD_WAL_DIR, {new}, has {format_size(free)} free; "
            "grow that volume, or unset the setting"
        )
    locations.copy_tree(layout, locations.wal_entries(old), staged)
    locations.point_link(layout, layout.state / _ARRIVING, staged)
