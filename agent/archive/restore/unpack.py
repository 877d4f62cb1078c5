"""Unpacks a base backup's tar stream. Blocks."""

import io
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from agent.archive.storage.compression import CorruptFile
from agent.archive.storage.store import CHUNK
from agent.system.account import Account


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        length = min(len(buffer), len(self._rest))
        buffer[:length], self._rest = self._rest[:length], self._rest[length:]
        return length


def unpack(chunks: Iterator[bytes], directory: Path, owner: Account, what: str) -> None:
    """Makes plain files and directories only, and only inside `directory`."""
    try:
        with tarfile.open(fileobj=_Reader(chunks), mode="r|", bufsize=CHUNK) as tar:
            while entry := tar.next():
                # tarfile would remember every entry.
                tar.members.clear()  # type: ignore[attr-defined]
                _extract(tar, entry, directory, owner)
    except tarfile.TarError as error:
        raise CorruptFile(f"{what} is corrupt: {error}") from None
    # The stream's checksums are verified only when it is read to its end.
    for _ in chunks:
        pass


def _extract(tar: tarfile.TarFile, entry: tarfile.TarInfo, directory: Path, owner: Account) -> None:
    name = PurePosixPath(entry.name)
    if name.is_absolute() or ".." in name.parts or not (entry.isdir() or entry.isreg()):
        raise tarfile.TarError(f"{entry.name!r} does not belong in a data directory")
    path = directory / name
    if entry.isdir():
        path.mkdir(0o700, exist_ok=True)
    else:
        source = tar.extractfile(entry)
        assert source
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            shutil.copyfileobj(source, file, CHUNK)
    owner.own(path)
