"""The one owner of a postmaster. It works by signals and files, so it needs no free connection."""

import asyncio
import logging
import signal
import struct
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.postgres.control_file import ClusterState, read_control_file
from agent.postgres.programs import Programs
from agent.postgres.server_log import ServerRecord, parse_lines
from agent.system import clock
from agent.system.children import Child, Children, LineReader, describe_exit
from agent.system.processes import server_processes, signal_all
from agent.system.waiting import poll
from agent.wire.errors import OperationalError

log = logging.getLogger("postgres")
_SSL_REQUEST = struct.pack("!ii", 8, 80877103)
_IMMEDIATE_SHUTDOWN_SECONDS = 0.5
_COMPLAINTS_KEPT = 3


@dataclass(frozen=True)
class ShutdownTimeouts:
    """How long a shutdown waits for each thing, in seconds from its beginning."""

    in_all: Callable[[], float]
    """Asked again as it goes, since a signal or a Lease can shorten it."""
    for_replicas: float = 2
    for_archiver: float = 1
    """Counted from when nothing else is left."""
    spared_senders: Collection[int] = ()
    """WAL senders that get `for_spared` instead."""
    for_spared: float = 3


class Postmaster:
    def __init__(
        self,
        pgdata: Path,
        programs: Programs,
        children: Children,
        on_change: Callable[[], None] = lambda: None,
        on_record: Callable[[ServerRecord], None] = lambda _: None,
    ) -> None:
        self._pgdata = pgdata
        self._programs = programs
        self._children = children
        self._on_change = on_change
        self._on_record = on_record
        self._reader: LineReader | None = None
        self._complaints: list[str] = []
        self._last_message = ""
        self._was_ready = self._is_prepared = False
        self.child: Child | None = None
        """From its start until what it left behind is cleared away."""
        self.started_at = 0.0
        self.is_stopping = False

    @property
    def is_alive(self) -> bool:
        return self.child is not None and self.child.code is None

    @property
    def is_frozen(self) -> bool:
        return self.child is not None and self.child.is_frozen

    @property
    def is_ready(self) -> bool:
        """Whether it accepts connections."""
        if not self.child or self.child.code is not None or self.is_stopping:
            return False
        if not self._was_ready and says_ready(self._pgdata):
            self._was_ready = True
            self._complaints.clear()
        return self._was_ready

    @property
    def was_ready(self) -> bool:
        return self._was_ready

    def prepare_start(self) -> None:
        """The part of a start that touches the data volume. It blocks, and may be called in a thread beforehand."""
        if others := server_processes(self._pgdata):
            raise OperationalError(f"another PostgreSQL (process {min(others)}) works in {self._pgdata}; stop it")
        # The number in a leftover file may by now be any process's, and PostgreSQL would refuse to start.
        (self._pgdata / "postmaster.pid").unlink(missing_ok=True)
        self._pgdata.chmod(0o700)
        self._is_prepared = True

    def start(self, config_file: Path, overrides: Mapping[str, int] | None = None) -> None:
        if not self._is_prepared:
            self.prepare_start()
        self._is_prepared = False
        for socket_lock in config_file.parent.glob(".s.PGSQL.*.lock"):
            socket_lock.unlink()
        self._complaints.clear()
        self._was_ready = self.is_stopping = False
        self._reader = self._reader or LineReader(self._on_lines)
        options = [f"--{name}={value}" for name, value in (overrides or {}).items()]
        self.child = self._children.spawn(
            [self._programs / "postgres", "-D", self._pgdata, f"--config-file={config_file}", *options],
            stdout=self._reader.write_end,
            stderr=self._reader.write_end,
            death_signal=signal.SIGQUIT,
            held_signals=[signal.SIGHUP],
            touches_data=True,
            on_change=self._on_change,
        )
        self.started_at = clock.now()

    def _on_lines(self, lines: list[str]) -> None:
        for record in parse_lines(lines):
            # A standby that waits for WAL says so at every try: during a role change, ten times a second.
            is_echo = record.backend == "startup" and record.message == self._last_message
            self._last_message = record.message
            log.log(logging.DEBUG if is_echo else record.level, "%s", record.message, extra={"fields": record.fields})
            is_the_servers = record.backend in ("postmaster", "startup", "") or record.severity == "PANIC"
            if is_the_servers and (record.level >= logging.ERROR or record.is_about_settings):
                self._complaints = [*self._complaints, record.message][-_COMPLAINTS_KEPT:]
            self._on_record(record)

    def describe_end(self) -> str:
        if self._reader:
            self._reader.drain()
        code = self.child.code if self.child else None
        return f"PostgreSQL {describe_exit(code or 0)}" + "".join(f": {words}" for words in self._complaints)

    def reload(self) -> None:
        if self.child and not self.is_stopping:
            self.child.signal(signal.SIGHUP)

    def promote(self) -> None:
        """Blocks on the data volume, and may be called in a thread."""
        child = self.child
        assert child
        (self._pgdata / "promote").touch()
        child.signal(signal.SIGUSR1)

    def wake_replay(self) -> None:
        """Told to promote just as its stream ends, replay can first sleep out the interval between its retries."""
        signal_all(self._processes_titled(": startup "), signal.SIGHUP)

    def _processes_titled(self, words: str) -> list[int]:
        return [pid for pid, title in server_processes(self._pgdata).items() if words in title]

    def begin_stop(self) -> None:
        """A fast shutdown. Never a smart one, under which open sessions go on committing."""
        if self.child and self.is_alive and not self.is_stopping:
            self.is_stopping = True
            self.child.signal(signal.SIGINT)
            if self.child.is_frozen:
                self.child.signal(signal.SIGCONT)

    async def stop(self, patience: ShutdownTimeouts, on_clean: Callable[[], None] = lambda: None) -> None:
        """Returns once no process is left. `on_clean` is called as soon as the last checkpoint is written."""
        self.begin_stop()
        began = clock.now()
        is_clean = False
        alone_since: float | None = None
        next_look = min(patience.for_replicas, 0.05)

        async def is_over() -> bool:
            nonlocal is_clean, alone_since, next_look
            waited = clock.now() - began
            if not is_clean and (control := read_control_file(self._pgdata)) and self._was_ready:
                is_clean = control.state is ClusterState.SHUT_DOWN
                if is_clean:
                    on_clean()
            if self.is_alive and waited >= next_look:
                next_look = waited + 0.02
                if not self._hurry_senders(patience, waited) and is_clean:
                    alone_since = alone_since or waited
            is_only_archiving = alone_since is not None and waited - alone_since >= patience.for_archiver
            return not self.is_alive or is_only_archiving or waited >= patience.in_all()

        await poll(is_over, float("inf"))
        await self.kill(gently=True)

    def _hurry_senders(self, patience: ShutdownTimeouts, waited: float) -> bool:
        """Whether any is left. One whose replica is frozen holds the shutdown up, and needs SIGTERM twice."""
        senders = self._processes_titled(": walsender ")
        for pid in senders:
            if waited >= (patience.for_spared if pid in patience.spared_senders else patience.for_replicas):
                signal_all([pid], signal.SIGTERM)
                signal_all([pid], signal.SIGCONT)
        return bool(senders)

    async def kill(self, *, gently: bool = False) -> None:
        """Ends every process of the server, since a postmaster that was killed leaves its children running."""
        if not (child := self.child):
            return
        self.is_stopping |= self.is_alive
        if gently and self.is_alive:
            child.signal(signal.SIGQUIT)
            with suppress(TimeoutError):
                await asyncio.wait_for(child.wait(), _IMMEDIATE_SHUTDOWN_SECONDS)
        child.signal(signal.SIGKILL)
        killed: set[int] = set()

        async def are_gone() -> bool:
            left = server_processes(self._pgdata)
            signal_all(left, signal.SIGKILL)
            killed.update(left)
            # One that is still exiting holds the shared memory, and would make the next start fail.
            return not left and child.code is not None and not any(Path(f"/proc/{pid}").exists() for pid in killed)

        if not await poll(are_gone, 5):
            await child.wait()

    def forget(self) -> None:
        self.child = None
        if self._reader:
            self._reader.close()
            self._reader = None


def says_ready(pgdata: Path) -> bool:
    """Whether the postmaster's own file says that it accepts connections."""
    with suppress(OSError, IndexError):
        return (pgdata / "postmaster.pid").read_bytes().split(b"\n")[7].strip() == b"ready"
    return False


async def accepts_connections(socket_directory: Path, port: int, timeout: float) -> bool:
    """Only a new connection shows that a postmaster hangs. This one takes no slot and leaves no log line."""
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_unix_connection(f"{socket_directory}/.s.PGSQL.{port}")
            try:
                writer.write(_SSL_REQUEST)
                return bool(await reader.read(1))
            finally:
                writer.close()
    except OSError:
        return False
