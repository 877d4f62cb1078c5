"""Replays archived WAL into an unpacked backup, with a PostgreSQL that no client can reach."""

import asyncio
import logging
import re
import signal
from collections.abc import Callable, Mapping
from pathlib import Path

from agent.archive.bridge import Answer, Bridge
from agent.archive.catalog import Catalog
from agent.archive.destinations import PARALLEL
from agent.archive.fetch import Prefetcher
from agent.archive.recovery_settings import private_parameters
from agent.archive.repository import Repository
from agent.archive.restore_plan import Attempt
from agent.archive.store import Absent
from agent.archive.threads import Threads
from agent.archive.wal_files import is_segment
from agent.postgres.conf_text import assignments
from agent.postgres.control_file import ClusterState, read_control_file
from agent.postgres.layout import Layout
from agent.postgres.postmaster import says_ready
from agent.postgres.programs import Programs
from agent.postgres.timelines import history_name, parse_segment_name
from agent.settings.model import Settings
from agent.settings.values import RestoreTarget
from agent.system.children import Child, Children, LineReader, describe_exit
from agent.system.files import write_if_changed
from agent.system.waiting import Backoff, poll
from agent.wire.errors import Trouble

log = logging.getLogger(__name__)

_NOT_REACHED = "recovery ended before configured recovery target was reached"
_TRIES = 4


class Recovery:
    """To PostgreSQL any file it cannot get or read is the end of WAL. Here the plan says where the end is."""

    def __init__(
        self,
        data: Path,
        settings: Settings,
        layout: Layout,
        programs: Programs,
        children: Children,
        repository: Repository,
        catalog: Catalog,
        attempt: Attempt,
        on_progress: Callable[[float], None],
    ) -> None:
        self._data = data
        self._settings = settings
        self._layout = layout
        self._programs = programs
        self._children = children
        self._repository = repository
        self._catalog = catalog
        self._attempt = attempt
        self._on_progress = on_progress
        self._threads = Threads(PARALLEL)
        self._bridge = Bridge(layout.run, "restore", layout.account, Answer.ABORT)
        self._files = Prefetcher(layout.state / "restore-fetch", layout.account, self._fetch)
        self._given: dict[str, str] = {}
        self._failure: Exception | None = None
        self._complaints: list[str] = []
        self._furthest = -1

    async def run(self, target: RestoreTarget | None, parameters: Mapping[str, str]) -> bool:
        """Whether the target was reached. If so, the data is promoted and shut down."""
        self._given = dict(parameters)
        self._bridge.open()
        serving = asyncio.create_task(self._bridge.serve(self._on_request))
        try:
            if await self._replay(target):
                return True
            return self._attempt.covers_target and await self._replay(None)
        finally:
            serving.cancel()
            await asyncio.wait([serving])
            await self._files.close()

    async def _replay(self, target: RestoreTarget | None) -> bool:
        write_if_changed(self._data / "recovery.signal", b"", self._layout.account)
        self._complaints.clear()
        self._furthest = -1
        reader = LineReader(self._on_log)
        try:
            server = self._children.spawn(
                self._command(target),
                env={"LC_MESSAGES": "C", "LANGUAGE": ""},
                stdout=reader.write_end,
                stderr=reader.write_end,
                death_signal=signal.SIGQUIT,
                touches_data=True,
            )
            was_promoted = await self._see_through(server)
        finally:
            reader.close()
        if self._failure:
            raise self._failure
        fell_short = any(_NOT_REACHED in line for line in self._complaints)
        said = "; ".join(self._complaints[-4:])
        if not was_promoted and not fell_short:
            raise Trouble(f"PostgreSQL {describe_exit(server.code or 0)} during recovery: {said}")
        # Having read the last segment to its end, PostgreSQL asks for the next.
        if (target is None or fell_short) and self._furthest < self._attempt.segments.stop:
            name = self._catalog.name_of(max(self._furthest, self._attempt.segments.start))
            raise Trouble(f"the segment {name} is corrupt: PostgreSQL could not replay it to its end: {said}")
        return was_promoted

    async def _see_through(self, server: Child) -> bool:
        async def is_over() -> bool:
            return server.code is not None or says_ready(self._data)

        try:
            await poll(is_over, float("inf"))
            was_ready = server.code is None
            server.signal(signal.SIGINT)
            await server.wait()
        finally:
            server.signal(signal.SIGQUIT)
            await server.wait()
        control = read_control_file(self._data)
        return was_ready and control is not None and control.state == ClusterState.SHUT_DOWN

    def _command(self, target: RestoreTarget | None) -> list[str | Path]:
        parameters = private_parameters(self._layout, self._settings) | {
            "restore_command": self._bridge.command,
            "recovery_target_timeline": str(self._catalog.history.timeline),
            "recovery_target_action": "promote",
            "archive_cleanup_command": "",
            "recovery_end_command": "",
        }
        if self._programs.major >= 15:
            # Reading ahead would trip over damage that lies beyond the target.
            parameters["recovery_prefetch"] = "off"
        if target:
            parameters[f"recovery_target_{target.kind}"] = target.value
            # A position names the start of the first record that had not been written yet.
            parameters["recovery_target_inclusive"] = "off" if target.kind == "lsn" else "on"
        file = self._layout.run / "restore.conf"
        write_if_changed(file, assignments(self._given | parameters).encode(), self._layout.account)
        return [self._programs / "postgres", "-D", self._data, f"--config-file={file}"]

    def _on_log(self, lines: list[str]) -> None:
        for line in lines:
            is_complaint = re.match(
                r"postgres:|FATAL|PANIC|HINT: +(Increase|Set)|LOG: +(invalid|incorrect|unexpected|record with)", line
            )
            if is_complaint:
                self._complaints = [*self._complaints[-9:], " ".join(line.split())]
            is_routine = "restored log file" in line
            log.log(logging.DEBUG if is_routine else logging.INFO, "recovery: %s", line)

    async def _on_request(self, name: str, local_name: str) -> Answer:
        try:
            wanted = self._stored_names(name)
            if not wanted:
                return Answer.NO
            await asyncio.wait([self._files.want(wanted)])
            await self._files.deliver(wanted[0], self._data / "pg_wal" / local_name)
        except Absent as error:
            if not is_segment(name) and name != history_name(self._catalog.history.timeline):
                return Answer.NO
            self._failure = error
            raise
        except Exception as error:
            self._failure = error
            raise
        return Answer.DONE

    def _stored_names(self, name: str) -> list[str]:
        """The file that answers this request, and those to fetch ahead; none if the plan leaves it out."""
        catalog, segments, partial = self._catalog, self._attempt.segments, self._attempt.partial
        if not is_segment(name):
            return [name] if catalog.history.timeline > 1 else []
        number = parse_segment_name(name, catalog.segment_size)[1]
        self._furthest = max(self._furthest, number)
        if partial == f"{name}.partial":
            return [partial]
        if number not in segments or name != catalog.name_of(number):
            return []
        self._on_progress((self._furthest - segments.start) / len(segments))
        return [catalog.name_of(ahead) for ahead in range(number, min(number + PARALLEL + 1, segments.stop))]

    async def _fetch(self, name: str, path: Path) -> None:
        backoff = Backoff(0.5, 5)
        while True:
            try:
                return await self._threads.run(
                    lambda: self._repository.get_wal(name, path), self._settings.archive_command_timeout
                )
            except Trouble as error:
                if type(error) is not Trouble or backoff.failures + 1 == _TRIES or path.exists():
                    raise
            await asyncio.sleep(backoff.next_delay())
