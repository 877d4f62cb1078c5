"""The postmaster that serves PGDATA, and its processes as /proc shows them."""

import signal
from collections.abc import Mapping
from pathlib import Path

from agent.postgres.layout import Layout
from agent.postgres.postmaster import Postmaster, accepts_connections
from agent.postgres.programs import Programs
from agent.postgres.server_log import ServerRecord
from agent.system.children import Children
from agent.system.processes import context_switches, is_stopped, server_processes, signal_all
from agent.system.waiting import Notifier, finish_in_thread


class LocalPostmaster(Postmaster):
    def __init__(self, layout: Layout, port: int, config_file: Path, programs: Programs, children: Children) -> None:
        self.changed = Notifier()
        self.logged = Notifier()
        self.has_asked_for_wal = False
        self._layout = layout
        self._port = port
        self._config_file = config_file
        super().__init__(layout.pgdata, programs, children, self.changed.notify, self._note_record)

    def _note_record(self, record: ServerRecord) -> None:
        self.has_asked_for_wal |= record.backend == "walreceiver"
        if record.backend in ("postmaster", "startup", "walreceiver"):
            self.logged.notify()

    @property
    def process(self) -> object | None:
        return self.child

    @property
    def has_refused_to_start(self) -> bool:
        return not self.was_ready and self.child is not None and self.child.code == 1

    async def prepare_launch(self) -> None:
        await finish_in_thread(self.prepare_start)

    def launch(self, limit_overrides: Mapping[str, int]) -> None:
        self.start(self._config_file, limit_overrides)
        self.has_asked_for_wal = False

    async def request_promotion(self) -> None:
        await finish_in_thread(self.promote)

    async def accepts_connections(self, timeout: float) -> bool:
        return await accepts_connections(self._layout.run, self._port, timeout)

    def wal_receivers(self) -> list[int]:
        return self._processes_titled(": walreceiver")

    def terminate_process(self, pid: int) -> None:
        signal_all([pid], signal.SIGTERM)
        signal_all([pid], signal.SIGCONT)

    def kill_process(self, pid: int) -> None:
        signal_all([pid], signal.SIGKILL)

    def is_process_stopped(self, pid: int) -> bool:
        return is_stopped(pid)

    def recovery_work(self) -> int:
        titles = server_processes(self._layout.pgdata)
        return context_switches(
            pid for pid, title in titles.items() if ": startup" in title or ": checkpointer" in title
        )
