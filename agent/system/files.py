"""Files that survive a power cut, and the versioned records kept in them."""

import asyncio
import os
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Generic, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from agent.system.account import Account
from agent.wire.errors import ConfigError, OperationalError


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, owner: Account | None = None, *, durable: bool = True) -> None:
    """Readers see the old content or the new, never a mix. The mode is 0600."""
    temporary = path.with_name(f".{path.name}.new")
    temporary.unlink(missing_ok=True)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            if owner:
                owner.own(temporary)
            if durable:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync_path(path.parent)


def write_if_changed(path: Path, content: bytes, owner: Account | None = None) -> bool:
    """Writes without fsync, so use it only for files that can be generated again. Returns whether the file changed."""
    try:
        if path.read_bytes() == content:
            return False
    except FileNotFoundError:
        pass
    write_atomically(path, content, owner, durable=False)
    return True


def rename_durably(source: Path, target: Path) -> None:
    source.rename(target)
    sync_path(target.parent)
    if source.parent != target.parent:
        sync_path(source.parent)


def copy_durably(source: Path, target: Path) -> None:
    temporary = target.with_name(f".{target.name}.new")
    shutil.copyfile(source, temporary)
    sync_path(temporary)
    rename_durably(temporary, target)


def scratch_file() -> IO[bytes]:
    """Returns an unnamed, unbuffered file, in memory if possible. Some builds of Python lack `os.memfd_create`."""
    return tempfile.TemporaryFile(buffering=0, dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


def free_bytes(path: Path) -> int:
    volume = os.statvfs(path)
    return volume.f_bavail * volume.f_frsize


def tree_bytes(root: Path) -> int:
    return sum(
        os.lstat(os.path.join(directory, name)).st_size for directory, _, names in os.walk(root) for name in names
    )


M = TypeVar("M", bound=BaseModel)
# One thread, so that records reach the disk in the order in which they were changed. Python joins it at exit.
_WRITER = ThreadPoolExecutor(1, "records")
_FLUSH_SECONDS = 5


class Record(Generic[M]):
    """A model kept in a JSON file, under a format version.

    A change takes effect in memory at once and is written by a thread, so a stalled disk cannot stall the event loop.
    Await `flush` before doing anything that depends on the change being durable.
    """

    def __init__(self, path: Path, default: M, owner: Account | None = None, version: int = 1) -> None:
        self._path = path
        self._owner = owner
        self._version = version
        self.value = default
        try:
            stored = orjson.loads(path.read_bytes())
            if stored["format"] != version:
                raise ConfigError(
                    f"{path} has format {stored['format']!r} and this pgpod reads {version}; "
                    "run the release that wrote it, or a later one"
                )
            del stored["format"]
            self.value = type(default).model_validate(stored)
        except FileNotFoundError:
            pass
        except (OSError, orjson.JSONDecodeError, ValidationError, KeyError, TypeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise ConfigError(f"{path} cannot be read: {cause}; mend it, or move it away") from None

        self._on_disk = self.value
        self._writing: Future[OSError | None] | None = None

    def save(self, value: M) -> None:
        """Never blocks and never raises. Saving the same value again retries a write that failed."""
        is_new = value != self.value
        if is_new:
            self.value = value
        writing = self._writing
        if not writing or writing.done():
            needs_write = self.value is not self._on_disk
        else:
            # A write that is still queued will take the new value; one that has begun may have taken the old.
            needs_write = is_new and (writing.running() or writing.done())
        if needs_write:
            self._writing = _WRITER.submit(self._write)

    async def flush(self, timeout: float = _FLUSH_SECONDS) -> None:
        """Returns once the present value, or a later one, is on disk. Raises `OperationalError`."""
        self.save(self.value)
        if not self._writing or (self._writing.done() and self.value is self._on_disk):
            return
        outcome = asyncio.wrap_future(self._writing)
        if not (await asyncio.wait([outcome], timeout=timeout))[0]:
            raise OperationalError(f"{self._path} was not written within {timeout:g}s; check the volume")
        if error := outcome.result():
            raise OperationalError(f"cannot write {self._path}: {error.strerror}; make room, or mend the volume")

    def _write(self) -> OSError | None:
        value = self.value
        try:
            if self._owner and not self._path.parent.is_dir() and self._path.parent.parent.is_dir():
                self._owner.make_directory(self._path.parent)
            content = orjson.dumps({"format": self._version, **value.model_dump(mode="json")})
            write_atomically(self._path, content + b"\n", self._owner)
        except OSError as error:
            return error
        self._on_disk = value
        return None
