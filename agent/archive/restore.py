"""Makes a data directory from an archive. It only ever reads the archive."""

import asyncio
import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from agent.archive.origin import new_origin, record_origin
from agent.archive.ownership import NotOwner, Ownership
from agent.archive.recovery import Recovery
from agent.archive.recovery_settings import DataSettings
from agent.archive.repository import Repository
from agent.archive.restore_plan import plan_restore, why_not_reached
from agent.archive.source import open_source, writes_into
from agent.archive.store import open_store
from agent.archive.survey import read_catalog
from agent.archive.threads import Threads
from agent.archive.unpack import unpack
from agent.postgres.control_file import read_control_file
from agent.postgres.layout import Layout
from agent.postgres.programs import Programs
from agent.settings.model import Settings
from agent.settings.values import format_size
from agent.system.children import Children
from agent.system.files import free_bytes, sync_path
from agent.system.waiting import finish_in_thread
from agent.wire.archive import Backup
from agent.wire.errors import BadSettings, Trouble

log = logging.getLogger(__name__)

Report = Callable[[str, float | None], None]
_LISTING_SECONDS = 600


def check_restore_settings(settings: Settings) -> None:
    if settings.restore_from and settings.archive and writes_into(settings.archive, settings.restore_from):
        raise BadSettings(
            f"PGPOD_ARCHIVE is {settings.archive!r}, the archive that PGPOD_RESTORE_FROM restores from; "
            "a restored cluster would mix its timelines with its source's, so give it an archive of its own"
        )


async def restore_into(
    staging: Path, settings: Settings, layout: Layout, programs: Programs, children: Children, report: Report
) -> None:
    """Leaves a recovered, promoted and cleanly shut down data directory in the empty `staging`."""
    source, target, threads = settings.restore_from, settings.restore_target, Threads(1)
    assert source
    report(f"reading the archive {source}", None)
    repository = await threads.run(lambda: open_source(source), _LISTING_SECONDS)
    catalog = await threads.run(lambda: read_catalog(repository), _LISTING_SECONDS)
    attempts = plan_restore(catalog, target)
    origin = await _choose_origin(settings, layout, repository.system_id)
    for problem in catalog.problems:
        log.warning("passing over a record: %s", problem)
    for attempt in attempts:
        backup = attempt.backup
        await finish_in_thread(lambda: _empty(staging, layout))
        _check_fit(backup, programs, staging)
        log.info("restoring the backup %s of %s to %s", backup.id, repository.url, target or "the end of WAL")
        await _unpack(repository, backup, staging, settings, layout, report)
        report(f"checking the backup {backup.id} against its manifest", 0.5)
        verifying: list[str | Path] = [programs / "pg_verifybackup", "--no-parse-wal", "--quiet", staging]
        (await children.run(verifying, timeout=None, touches_data=True)).check()
        (staging / "backup_manifest").unlink()

        def on_progress(share: float) -> None:
            report(f"replaying WAL to {target or 'its end'}", 0.5 + min(share, 1) / 2)

        control = read_control_file(staging)
        if control is None or control.system_id != repository.system_id:
            raise Trouble(f"the backup {backup.id} is not of system {repository.system_id}")
        data_settings = DataSettings(staging, programs, children)
        parameters = await data_settings.for_recovery(control) | settings.parameters
        # ALTER SYSTEM's settings are for the source's surroundings, and may name files or a target of their own.
        altered, held = staging / "postgresql.auto.conf", staging / "postgresql.auto.conf.held"
        if altered.exists():
            altered.rename(held)
        recovery = Recovery(staging, settings, layout, programs, children, repository, catalog, attempt, on_progress)
        if await recovery.run(target, parameters):
            if held.exists():
                held.rename(altered)
            promoted = read_control_file(staging)
            assert promoted
            record_origin(staging / "pg_wal", promoted.timeline, origin, layout.account)
            await data_settings.keep_needed_limits(control, layout.account)
            (staging / "postmaster.opts").unlink(missing_ok=True)
            sync_path(staging)
            return
    assert target
    raise Trouble(why_not_reached(catalog, target, attempts[0]))


async def _choose_origin(settings: Settings, layout: Layout, system_id: str) -> str:
    """Refuses an archive that another copy has written, before the restore has taken any time."""
    archive = settings.archive
    if not archive:
        return new_origin()
    try:
        return await Threads(1).run(
            lambda: Ownership(settings, layout).origin_for_restore(Repository(open_store(archive), system_id)),
            settings.archive_command_timeout,
        )
    except NotOwner:
        raise
    except Trouble as error:
        # The data matters more, and each push checks the owner again.
        log.warning("restoring although PGPOD_ARCHIVE cannot be read: %s", error)
        return new_origin()


def _empty(staging: Path, layout: Layout) -> None:
    layout.account.make_directory(staging)
    staging.chmod(0o700)
    for path in staging.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _check_fit(backup: Backup, programs: Programs, staging: Path) -> None:
    major = Programs(programs.directory, backup.postgres_version).major
    if major != programs.major:
        raise Trouble(
            f"the backup {backup.id} is of PostgreSQL {major}, and this member runs {programs.major}; "
            f"use an image of PostgreSQL {major}, or set PGPOD_BINDIR"
        )
    if (free := free_bytes(staging)) < backup.size_bytes:
        raise Trouble(
            f"the backup {backup.id} takes {format_size(backup.size_bytes)}, and the volume has "
            f"{format_size(free)} free; enlarge it"
        )


async def _unpack(
    repository: Repository, backup: Backup, staging: Path, settings: Settings, layout: Layout, report: Report
) -> None:
    done, last_heard, given_up = 0, time.monotonic(), threading.Event()

    def chunks() -> Iterator[bytes]:
        nonlocal done, last_heard
        for chunk in repository.read_backup_data(backup):
            if given_up.is_set():
                raise Trouble("the restore was given up")
            done, last_heard = done + len(chunk), time.monotonic()
            yield chunk

    what = f"the backup {backup.id}"
    work = asyncio.create_task(Threads(1).run(lambda: unpack(chunks(), staging, layout.account, what), None))
    try:
        while not work.done():
            report(f"unpacking {what}", min(done / backup.size_bytes, 1) / 2)
            if time.monotonic() - last_heard > settings.archive_command_timeout:
                raise Trouble(f"the archive sent nothing of {what} for {settings.archive_command_timeout:g}s")
            await asyncio.wait([work], timeout=0.25)
        work.result()
    finally:
        # The thread stops at its next chunk, and must not write into a directory that is being cleared.
        given_up.set()
        await asyncio.wait([work], timeout=1)
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
