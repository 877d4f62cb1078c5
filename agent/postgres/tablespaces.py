"""Notices a tablespace whose volume is blank or not mounted. Everything here blocks.

PostgreSQL starts, streams and takes base backups without it, and fails only the queries that read it. A rewind against
such a server deletes the tablespace on the other member too.
"""

import os
import struct
from contextlib import suppress
from pathlib import Path

from agent.postgres.data_directory import major_version
from agent.postgres.locations import tablespace_links
from agent.wire.errors import OperationalError

_CATALOG_VERSION = struct.Struct("=12xI")


def _version_directory(data: Path) -> str:
    """Returns the name of the subdirectory that CREATE TABLESPACE makes, and only DROP TABLESPACE removes."""
    with open(data / "global/pg_control", "rb") as control:
        [catalog_version] = _CATALOG_VERSION.unpack(control.read(_CATALOG_VERSION.size))
    return f"PG_{major_version(data)}_{catalog_version}"


def missing(data: Path) -> dict[Path, Path]:
    """Each link in pg_tblspc that leads to no tablespace, and the directory that is not there."""
    found = {}
    for link in tablespace_links(data):
        if not os.path.isdir(link / (name := _version_directory(data))):
            # DROP TABLESPACE may have removed the link meanwhile.
            with suppress(FileNotFoundError):
                found[link] = link.parent / link.readlink() / name
    return found


def problem(data: Path) -> str | None:
    for link, directory in missing(data).items():
        return (
            f"the tablespace with the OID {link.name} has lost its files, since {directory} is missing; mount its "
            "volume. If that is lost, make a member that has the files the primary, and run `pgpod reinit` on this "
            "one. Create the directory only if the tablespace held nothing but temporary files"
        )
    return None


def check_present(data: Path, refusal: str) -> None:
    if found := problem(data):
        raise OperationalError(f"{refusal}: {found}")
