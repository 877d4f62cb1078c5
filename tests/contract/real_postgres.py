"""Real PostgreSQL servers behind `agent.host`, all in the test's own process."""

import asyncio
import ctypes
import os
import shutil
import signal
import tempfile
from contextlib import AsyncExitStack, contextmanager
from functools import cache
from pathlib import Path

import psycopg

from agent.host.config import LocalConfig
from agent.host.database import LocalDatabase
from agent.host.installation import Installation
from agent.main import build_host
from agent.postgres.layout import Layout
from agent.postgres.programs import find_programs
from agent.postgres.timelines import parse_segment_name
from agent.settings.load import SettingsSource
from agent.settings.secrets import Secrets
from agent.system.account import Account
from agent.system.children import Children
from agent.system.files import free_bytes
from agent.system.processes import server_processes, signal_all
from agent.system.tls import Certificates
from tests.contract.link import Link
from tests.contract.server import Machines, Server, ignore
from tests.contract.waiting import PATIENCE, until
from tests.harness.ports import free_port
from tests.harness.tools import postgres_bindir

_PR_SET_CHILD_SUBREAPER = 36
_SEGMENT_SIZE = 1 << 20
_ROOM_NEEDED = 1 << 30
_PARAMETERS = """
fsync = off
shared_buffers = 4MB
autovacuum = off
wal_keep_size = 0
max_standby_streaming_delay = -1
max_logical_replication_workers = 0
"""
# One database is a third as much to copy. Frozen rows need no hint bits, whose WAL would move positions at a read.
_SETUP = (
    "create table written (number int)",
    "update pg_database set datistemplate = false",
    "drop database template0",
    "drop database template1",
    "vacuum freeze",
    "checkpoint",
    "select pg_switch_wal()",
)


@contextmanager
def scratch_directory():
    """In memory where there is room, since a clone and a rewind sync every file."""
    has_room = os.access("/dev/shm", os.W_OK) and free_bytes(Path("/dev/shm")) > _ROOM_NEEDED
    with tempfile.TemporaryDirectory(prefix="pgpod-test-", dir="/dev/shm" if has_room else None) as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@cache
def _programs():
    return find_programs(postgres_bindir(), None)


class RealServer(Server):
    def __init__(self, name, root, children, cleanups):
        environment = {
            "PGDATA": str(root / name),
            "PGPORT": str(free_port()),
            "PGPOD_LISTEN": "127.0.0.1:1",
            "PGPOD_NAME": name,
            "PGPOD_INIT_DIR": str(root / "no-scripts"),
            "PGPOD_TOKEN": "the-tests-token",
            "PGPOD_REPLICATION_PASSWORD": "the-replication-password",
            "POSTGRES_PASSWORD": "the-superusers-password",
            "POSTGRES_INITDB_ARGS": f"--wal-segsize={_SEGMENT_SIZE >> 20} --no-sync",
        }
        settings = SettingsSource(environment).load_each().model_copy(update={"socket_dir": None})
        self.layout = layout = Layout.of(settings)
        for directory in (layout.state, layout.run):
            layout.account.make_directory(directory)
        cleanups.callback(shutil.rmtree, layout.run)
        secrets = Secrets(settings, ignore)
        config = LocalConfig(settings, layout, secrets, Certificates(settings))
        local = Installation(settings, secrets, layout, _programs(), children, config)
        super().__init__(name, build_host(local, LocalDatabase(settings, layout, secrets), None))
        self._port = settings.pgport
        self._links = {}
        self._cleanups = cleanups
        cleanups.push_async_callback(self.close)

    def _link_to(self, other):
        if other not in self._links:
            self._links[other] = Link(other._port)
        return self._links[other]

    def endpoint_of(self, other):
        return f"127.0.0.1:{self._link_to(other).port}"

    def cut_from(self, other):
        self._link_to(other).cut()

    def reconnect_to(self, other):
        self._link_to(other).heal()

    async def _connect(self):
        place = {"host": str(self.layout.run), "port": self._port, "user": "postgres", "dbname": "postgres"}
        return await psycopg.AsyncConnection.connect(**place, autocommit=True, connect_timeout=PATIENCE)

    async def execute(self, statement, *parameters):
        async with await self._connect() as client:
            cursor = await client.execute(statement, parameters or None)
            return [value for (value,) in await cursor.fetchall()] if cursor.description else []

    async def commit(self, row):
        try:
            await self.execute("insert into written values (%s)", row)
        except psycopg.OperationalError:
            return False
        return True

    async def rows(self):
        return set(await self.execute("select number from written"))

    async def pause_replay(self):
        await self.execute("select pg_wal_replay_pause()")

        async def is_paused():
            return await self.execute("select pg_get_wal_replay_pause_state()") == ["paused"]

        await until(is_paused, "replay has paused")

    async def block_replay_with_query(self, primary):
        reader = await self._connect()
        self._cleanups.push_async_callback(reader.close)
        await reader.execute("begin; select from written")
        await primary.execute("begin; lock table written; commit")

    async def fill_segment(self):
        await self.execute("select pg_switch_wal()")
        await self.commit(0)

    def kill_postmaster(self):
        os.kill(self.postmaster.child.pid, signal.SIGKILL)

    def freeze(self, is_frozen):
        signal_all(server_processes(self.layout.pgdata), signal.SIGSTOP if is_frozen else signal.SIGCONT)

    async def close(self):
        await super().close()
        for link in self._links.values():
            await link.close()


class RealMachines(Machines):
    def __init__(self, template, cleanups):
        self._template = template
        self._cleanups = cleanups
        self._root = cleanups.enter_context(scratch_directory())
        # `Children` takes over the reaping of this whole process, which the tests that follow need back.
        cleanups.callback(signal.signal, signal.SIGCHLD, signal.getsignal(signal.SIGCHLD))
        cleanups.callback(ctypes.CDLL(None).prctl, _PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        self._children = Children(Account.for_data(self._root), environment)

    async def add(self, name, *, has_data=True):
        server = RealServer(name, self._root, self._children, self._cleanups)
        if has_data:
            shutil.copytree(self._template, server.layout.pgdata, copy_function=shutil.copyfile)
            server.layout.account.own_tree(server.layout.pgdata)
        return server


def run(story, template):
    async def main():
        async with AsyncExitStack() as cleanups:
            await story(RealMachines(template, cleanups))

    asyncio.run(main())


def make_template(template):
    """Runs initdb once, for all stories."""

    async def make(machines):
        server = await machines.add("template", has_data=False)
        await server.bootstrap()
        with (server.layout.pgdata / "postgresql.conf").open("a") as file:
            file.write(_PARAMETERS)
        await server.start()
        for statement in _SETUP:
            await server.execute(statement)
        await server.stop()
        for spare in sorted(server.layout.wal.glob("0*")):
            if parse_segment_name(spare.name, _SEGMENT_SIZE)[1] != server.control.checkpoint // _SEGMENT_SIZE:
                spare.unlink()
        shutil.move(server.layout.pgdata, template)

    run(make, None)
