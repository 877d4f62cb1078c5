"""The WAL that waits to be archived: PostgreSQL's `.ready` files, and the agent's spool.

A standby's restartpoint removes segments that are still `.ready`, so they are linked into the spool first.
PostgreSQL would overwrite a linked file when it recycles it, so `wal_recycle` is off while the spool holds any.
A link cannot leave its volume, so WAL that has a volume of its own is spooled there.
"""

import logging
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.archive.storage.origin import read_origin
from agent.archive.wal.files import WAL_FILE_NAME, archiving_order, is_abandoned, is_segment
from agent.postgres.control_file import ControlFile
from agent.postgres.layout import STATE_INSIDE_DATA, Layout, mount_point_of
from agent.postgres.locations import point_link
from agent.postgres.timelines import History
from agent.settings.values import format_size
from agent.system.files import copy_durably, free_bytes, sync_path, write_if_changed
from agent.wire.errors import OperationalError

log = logging.getLogger(__name__)
_ORIGIN = "origin"


@dataclass(frozen=True)
class PendingWal:
    names: frozenset[str] = frozenset()
    size: int = 0
    since: float | None = None
    spooled: frozenset[str] = frozenset()
    """The subset of `names` that is in the spool."""


class Backlog:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._markers = layout.wal / "archive_status"
        self._spool = layout.state / "archive-spool"
        self._wal_volume_spool = layout.state / "archive-spool-on-wal-volume"
        """A symbolic link to the spool on the WAL volume, which still finds the files after pg_wal has been moved."""

    def ready(self) -> list[str]:
        names = (name.removesuffix(".ready") for name in _names_in(self._markers) if name.endswith(".ready"))
        return sorted(filter(WAL_FILE_NAME.fullmatch, names), key=archiving_order)

    def spooled(self) -> list[Path]:
        """Returns the spooled files.

        Each is in a directory named after its system ID, since the data may be replaced.
        """
        paths = [
            spool / system_id / name
            for spool in (self._spool, self._wal_volume_spool)
            for system_id in _names_in(spool)
            for name in _names_in(spool / system_id)
            if WAL_FILE_NAME.fullmatch(name)
        ]
        return sorted(paths, key=lambda path: archiving_order(path.name))

    def spooled_copy(self, name: str, system_id: str | None) -> Path | None:
        paths = (spool / str(system_id) / name for spool in (self._spool, self._wal_volume_spool))
        return next((path for path in paths if path.exists()), None)

    def pending(self, segment_size: int, *, with_ready: bool) -> PendingWal:
        stamps = {name: self._markers / f"{name}.ready" for name in (self.ready() if with_ready else ())}
        spooled = {path.name: path for path in self.spooled()}
        stamps |= spooled
        since = []
        for name in sorted(stamps, key=archiving_order)[:3]:
            with suppress(OSError):
                since.append(stamps[name].stat().st_mtime)
        whole = sum(is_segment(name.removesuffix(".partial")) for name in stamps)
        return PendingWal(frozenset(stamps), whole * segment_size, min(since, default=None), frozenset(spooled))

    def origin_of(self, path: Path) -> str | None:
        """Returns the origin ID of the cluster that a spooled file came from; None for a file in pg_wal."""
        with suppress(FileNotFoundError):
            return (path.parent / _ORIGIN).read_text().strip() if path.parent != self._layout.wal else None
        return None

    def spool_ready_files(self, control: ControlFile, history: History | None) -> None:
        """Links the `.ready` files into the spool, except WAL on an abandoned timeline. PostgreSQL must be down."""
        names = [name for name in self.ready() if not (history and is_abandoned(name, history, control.segment_size))]
        if not names:
            return
        directory = self._make_directory(self._spool_beside_wal(), control.system_id)
        self._note_origin(directory, read_origin(self._layout.wal, control.timeline))
        for name in names:
            try:
                os.link(self._layout.wal / name, directory / name)
            except (FileExistsError, FileNotFoundError):
                pass
            except OSError:
                self._copy(self._layout.wal / name, directory / name)
            with suppress(FileNotFoundError):
                self.mark_spooled_ready(directory / name)
        for path in (directory, directory.parent, self._layout.state):
            sync_path(path)
        for name in names:
            self.mark_done(name)

    def _spool_beside_wal(self) -> Path:
        layout, link = self._layout, self._wal_volume_spool
        if mount_point_of(layout.wal) == mount_point_of(layout.state):
            return self._spool
        place = layout.wal.resolve() / STATE_INSIDE_DATA / self._spool.name
        if link.resolve() != place and any(path.is_relative_to(link) for path in self.spooled()):
            return self._spool
        for path in (place.parent, place):
            layout.account.make_directory(path)
            sync_path(path.parent)
        point_link(layout, link, place)
        return link

    def _make_directory(self, spool: Path, system_id: str) -> Path:
        for path in (spool.resolve(), spool / system_id, spool / system_id / "archive_status"):
            self._layout.account.make_directory(path)
        return spool / system_id

    def _note_origin(self, directory: Path, origin: str | None) -> None:
        # If the disk is too full for this file, the data directory's origin is used for the spool.
        with suppress(OSError):
            if origin:
                write_if_changed(directory / _ORIGIN, f"{origin}\n".encode(), self._layout.account)

    def mark_spooled_ready(self, spooled: Path) -> None:
        """An asynchronous pgBackRest pushes only what has a `.ready` file beside it."""
        spooled.stat()
        (spooled.parent / "archive_status" / f"{spooled.name}.ready").touch()

    def unshare(self) -> None:
        """Turns links into copies in the state directory, before pg_rewind overwrites or deletes what is in pg_wal."""
        shared: dict[Path, int] = {}
        for path in self.spooled():
            with suppress(FileNotFoundError):
                if (found := path.stat()).st_nlink > 1 or path.is_relative_to(self._wal_volume_spool):
                    shared[path] = found.st_size
        if (needed := sum(shared.values())) > (free := free_bytes(self._layout.state)):
            raise OperationalError(
                f"{format_size(needed)} of WAL are not archived yet and must be copied to {self._layout.state} first, "
                f"which has {format_size(free)} free; mend the archive, or grow the volume"
            )
        for path in shared:
            copy = self._make_directory(self._spool, path.parent.name) / path.name
            with suppress(FileNotFoundError):
                self._note_origin(copy.parent, self.origin_of(path))
                self._copy(path, copy)
                if copy != path:
                    self.mark_spooled_ready(copy)
                    self.release(path)

    def _copy(self, source: Path, target: Path) -> None:
        try:
            copy_durably(source, target)
        finally:
            target.with_name(f".{target.name}.new").unlink(missing_ok=True)
        self._layout.account.own(target)

    def release(self, spooled: Path) -> None:
        spooled.unlink(missing_ok=True)
        (spooled.parent / "archive_status" / f"{spooled.name}.ready").unlink(missing_ok=True)

    def set_aside(self, spooled: Path, why: str) -> None:
        """Moves a file that must not be archived out of the spool, and blocks.

        A hard-linked file is copied, because PostgreSQL would overwrite it when it recycles WAL again.
        """
        directory = self._layout.state / "unarchived-wal" / time.strftime("%Y%m%d", time.gmtime())
        for path in (directory.parent, directory):
            self._layout.account.make_directory(path)
        if spooled.stat().st_nlink > 1:
            self._copy(spooled, directory / spooled.name)
        else:
            shutil.move(spooled, directory / spooled.name)
        self.release(spooled)
        log.warning("%s is kept in %s and not archived: %s", spooled.name, directory, why)

    def mark_done(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self._markers / f"{name}.ready").rename(self._markers / f"{name}.done")

    def mark_ready(self, names: list[str]) -> None:
        """Hands files to a primary's archiver, which keeps them until they are archived."""
        for name in names:
            marker = self._markers / f"{name}.ready"
            try:
                (self._markers / f"{name}.done").rename(marker)
            except FileNotFoundError:
                marker.touch(0o600)
                self._layout.account.own(marker)
        sync_path(self._markers)


def _names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []
