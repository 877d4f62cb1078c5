"""`pgpod archive`: what a member reports of its archive, and what the archive really holds."""

import os
from contextlib import suppress

import click
from pydantic import ValidationError
from rich.console import Console

from agent.archive.storage.source import open_source
from agent.archive.verify import verify as verify_repository
from agent.cli.clients import operation_command
from agent.cli.tables import print_fields, print_json
from agent.cli.target import Target, connection_options
from agent.postgres.control_file import read_control_file
from agent.settings.model import Settings
from agent.settings.values import format_size
from agent.wire.archive import ArchiveState, ArchiveStatus
from agent.wire.errors import ConfigError, OperationalError


@click.group()
def archive() -> None:
    """Look at the WAL archive and the base backups.

    \b
    Example:
      pgpod archive status
    """


@archive.command()
@connection_options
@click.option("--member", metavar="NAME", help="The member to answer for.")
def status(target: Target, as_json: bool, member: str | None) -> None:
    """Show whether WAL is being archived, and what could be restored now.

    \b
    Example:
      pgpod archive status --address pgpod-rw
    """
    body = target.get("/pg/archive", member).body
    if as_json:
        print_json(body)
        return
    found = ArchiveStatus.model_validate(body)
    is_on, free = found.state != ArchiveState.DISABLED, found.wal_volume_free_bytes
    print_fields(
        [
            ("State", found.state if is_on else "disabled; set PGPOD_ARCHIVE to turn it on"),
            ("Destination", found.destination),
            ("Restorable", _window(found)),
            ("Last backup", found.last_backup_time),
            ("Backup error", found.last_backup_error),
            ("Waiting", _backlog(found) if is_on else None),
            ("Last archived", found.last_archived_wal and f"{found.last_archived_wal} at {found.last_archived_time}"),
            ("Last failed", found.last_failed_wal and f"{found.last_failed_wal} at {found.last_failed_time}"),
            ("Last error", found.last_error),
            ("Missing segments", found.missing_segments),
            ("Free for WAL", None if free is None else format_size(free)),
        ]
    )


def _window(found: ArchiveStatus) -> str | None:
    if found.restorable_from:
        return f"from {found.restorable_from} to {found.restorable_to}"
    return None if found.missing_segments is None else "nothing: there is no usable base backup"


def _backlog(found: ArchiveStatus) -> str:
    if not found.pending_segments:
        return "nothing"
    files = f"{found.pending_segments} file{'s' if found.pending_segments > 1 else ''}"
    return f"{files}, {format_size(found.pending_bytes)}, the oldest for {found.oldest_pending_seconds or 0:.0f}s"


@archive.command()
@click.argument("place", required=False, metavar="[ARCHIVE]")
@connection_options
def verify(place: str | None, target: Target, as_json: bool) -> None:
    """Read back every backup and WAL segment that a restore could need.

    ARCHIVE is a directory or an s3:// URL, and may end in a system ID. Left out, it is PGPOD_ARCHIVE, or else the
    archive of the member at --address. This command reads it directly, so it needs the volume or the AWS_* variables.
    It exits with 1 if anything is missing or corrupt.

    \b
    Example:
      pgpod archive verify s3://backups/orders
    """
    repository = open_source(_checked(place) if place else _archive_of(target))
    with Console(stderr=True).status("reading the archive") as spinner:
        result = verify_repository(repository, lambda done, total: spinner.update(f"read {done} of {total} files"))
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        spans = [f"from {w.from_time} to {w.to_time} ({w.from_lsn} to {w.to_lsn})" for w in result.windows]
        print_fields(
            [
                ("Archive", result.archive),
                ("Backups read", result.backups),
                ("Segments read", result.segments),
                *(("Restorable", span) for span in spans or ["nothing"]),
                *(("Problem", problem) for problem in result.problems or ["none"]),
            ]
        )
    if result.problems:
        more = f" (and {len(result.problems) - 1} more)" if len(result.problems) > 1 else ""
        raise OperationalError(f"the archive is not sound: {result.problems[0]}{more}")


@operation_command("/pg/archive/adopt")
def adopt() -> None:
    """Make this cluster the owner of an archive that another copy of it wrote.

    Run it on the primary, or on an empty member whose restore was refused. The former owner can no longer archive
    there. If its files are in the way, they are moved aside, and can still be restored.

    \b
    Example:
      pgpod archive adopt --address pgpod-rw
    """


archive.add_command(adopt)


def _checked(place: str) -> str:
    try:
        return str(Settings.model_validate({"archive": place}).archive)
    except ValidationError as error:
        raise ConfigError(f"ARCHIVE: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


def _archive_of(target: Target) -> str:
    settings, is_asked_for = target.settings, click.get_current_context().params.get("address")
    if settings.archive and not is_asked_for:
        control = read_control_file(settings.pgdata) if settings.pgdata else None
        return f"{settings.archive}/{control.system_id}" if control else settings.archive
    destination = target.get("/pg/archive").body.get("destination") or ""
    if not (destination.startswith("s3://") or os.path.isabs(destination)):
        raise OperationalError(
            f"{target.address} has no built-in archive; name one, or use the outside tool's own check"
        )
    with suppress(OperationalError, KeyError):
        return f"{destination}/{target.get('/pg/status').body['systemID']}".rstrip("/")
    return destination
