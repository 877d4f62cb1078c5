"""Takes one base backup: pg_basebackup's tar stream, through zstd, straight into the store."""

import asyncio
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from agent.archive.repository import Repository
from agent.archive.store import CHUNK
from agent.archive.threads import Threads
from agent.postgres.layout import Layout
from agent.postgres.programs import Programs
from agent.postgres.session import Session, settings_databases
from agent.settings.model import Settings
from agent.system.children import Children
from agent.system.waiting import poll
from agent.wire.archive import Backup
from agent.wire.base import rfc3339
from agent.wire.errors import Code, Refusal, Trouble

# No member can have this name, so the backup never counts as a synchronous replica.
_APPLICATION = "pgpod backup"
_WAL_RANGE = re.compile(rb'"Timeline": (\d+), "Start-LSN": "([0-9A-F/]+)", "End-LSN": "([0-9A-F/]+)"')
_TABLESPACES = "SELECT spcname FROM pg_tablespace WHERE spcname NOT IN ('pg_default', 'pg_global') ORDER BY 1"
_SIZE = "SELECT sum(pg_database_size(oid))::bigint AS bytes FROM pg_database"
_END_SENDER = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s AND usename = user"
_CHECKPOINT_SECONDS = 1800


class _TarStream:
    """The reading end of pg_basebackup's output. The manifest comes last in it, and ends with the WAL range."""

    def __init__(self, descriptor: int) -> None:
        self.size = 0
        self.ending = b""
        self._file = open(descriptor, "rb")  # noqa: SIM115 - closed by the thread that reads it

    def chunks(self) -> Iterator[bytes]:
        while chunk := self._file.read(CHUNK):
            self.size += len(chunk)
            self.ending = (self.ending + chunk[-16384:])[-16384:]
            yield chunk

    def close(self) -> None:
        self._file.close()


class BackupTaker:
    def __init__(self, settings: Settings, layout: Layout, programs: Programs, children: Children) -> None:
        self._settings = settings
        self._layout = layout
        self._programs = programs
        self._children = children
        self._session = Session(
            layout.run, settings.pgport, settings.postgres_user, other_databases=settings_databases(settings)
        )
        self._threads = Threads(4)

    async def take(self, repository: Repository, segment_size: int, on_progress: Callable[[float], None]) -> Backup:
        started, timeout = time.time(), self._settings.archive_command_timeout
        backup_id = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(started))}-{secrets.token_hex(3)}"
        try:
            expected = await self._measure()
            try:
                stream, stored_bytes, sha256 = await self._copy(repository, backup_id, expected, on_progress)
                finished = await self._archive_up_to_now()
            except Trouble:
                await self._give_up(repository, backup_id)
                raise
        finally:
            self._session.close()
        ranges = _WAL_RANGE.findall(stream.ending)
        if len(ranges) != 1:
            raise Trouble("pg_basebackup's manifest does not end with one WAL range")
        timeline, start, end = (part.decode() for part in ranges[0])
        backup = Backup(
            id=backup_id,
            member=self._settings.name,
            postgres_version=self._programs.version,
            timeline=int(timeline),
            start_lsn=start,
            end_lsn=end,
            start_time=rfc3339(started),
            end_time=rfc3339(finished),
            segment_size=segment_size,
            size_bytes=stream.size,
            stored_bytes=stored_bytes,
            sha256=sha256,
        )
        await self._threads.run(lambda: repository.complete_backup(backup), timeout)
        return backup

    async def _measure(self) -> int:
        if names := [row["spcname"] for row in await self._session.query(_TABLESPACES)]:
            raise Refusal(
                Code.INVALID_SETTINGS,
                f"base backups do not cover tablespaces, and this cluster has {', '.join(map(repr, names))}; "
                "move their contents to pg_default and drop them, or use an outside tool",
            )
        return int((await self._session.query(_SIZE, timeout=300))[0]["bytes"])

    async def _archive_up_to_now(self) -> float:
        """A moment that can be restored exactly: after the backup's end, with every commit before it archived."""
        moment = time.time()
        [row] = await self._session.query("SELECT pg_walfile_name(pg_switch_wal() - 1) AS name", timeout=60)

        async def is_archived() -> bool:
            return not (self._layout.wal / f"archive_status/{row['name']}.ready").exists()

        if not await poll(is_archived, self._settings.archive_command_timeout):
            raise Trouble(f"{row['name']}, the backup's last segment, was not archived in time")
        return moment

    async def _copy(
        self, repository: Repository, backup_id: str, expected: int, on_progress: Callable[[float], None]
    ) -> tuple[_TarStream, int, str]:
        read_end, write_end = os.pipe()
        stream = _TarStream(read_end)

        def store() -> tuple[int, str]:
            try:
                return repository.put_backup_data(backup_id, stream.chunks(), expected)
            finally:
                stream.close()

        upload = asyncio.create_task(self._threads.run(store, None))
        dump = asyncio.create_task(self._run_pg_basebackup(write_end))
        dump.add_done_callback(lambda _: os.close(write_end))
        try:
            seen, since = 0, time.monotonic()
            while not (upload.done() and dump.done()):
                await asyncio.wait([upload, dump], timeout=0.5, return_when=asyncio.FIRST_EXCEPTION)
                # The store's error comes first: pg_basebackup then only sees its pipe break.
                for task in (upload, dump):
                    if task.done():
                        task.result()
                on_progress(min(stream.size / expected, 0.99))
                if stream.size != seen:
                    seen, since = stream.size, time.monotonic()
                limit = self._settings.archive_command_timeout + (0 if seen else _CHECKPOINT_SECONDS)
                if time.monotonic() - since > limit:
                    raise Trouble(f"the backup stood still for {limit:g}s: the archive takes neither it nor its WAL")
            return stream, *upload.result()
        finally:
            upload.cancel()
            dump.cancel()
            await asyncio.gather(upload, dump, return_exceptions=True)

    async def _run_pg_basebackup(self, output: int) -> None:
        # With no WAL in the backup, the server ends it only once the WAL it needs is archived.
        options = "--pgdata=- --format=tar --wal-method=none --checkpoint=fast --no-password --label=pgpod"
        finished = await self._children.run(
            [self._programs / "pg_basebackup", *options.split()],
            timeout=None,
            stdout=output,
            env={
                "PGHOST": str(self._layout.run),
                "PGPORT": str(self._settings.pgport),
                "PGUSER": self._settings.postgres_user,
                "PGAPPNAME": _APPLICATION,
                "PGCONNECT_TIMEOUT": "10",
            },
        )
        finished.check()

    async def _give_up(self, repository: Repository, backup_id: str) -> None:
        # A sender that waits for the archiver does not notice that its client is gone, and keeps a replica's place.
        with suppress(Trouble):
            await self._session.query(_END_SENDER, [_APPLICATION])
        with suppress(Trouble):
            await self._threads.run(lambda: repository.delete_backup(backup_id), 5)
