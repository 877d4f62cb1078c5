"""The simulator's fakes, with no agent. All machines share the story's event loop, as they do on the real side."""

from contextlib import AsyncExitStack
from dataclasses import replace

from tests.contract.control_plane import ControlPlane
from tests.contract.server import Machines, Server
from tests.contract.waiting import PATIENCE, until
from tests.simulation.control_plane import UNLABELLED
from tests.simulation.network import NEVER, STORE, Fate
from tests.simulation.pod import Pod
from tests.simulation.volume import RECORD_SIZE, SEGMENT_SIZE
from tests.simulation.world import Shape, World

# The fakes draw how long each thing takes.
_SEEDS = range(5)
# The fake network decides a delay when a call is sent. This one outlasts what a story does before it heals.
_HELD_SECONDS = 0.35


class _Clients:
    """Stands in for the invariants, which many stories break on purpose. The fakes tell it of each acknowledgement."""

    def __init__(self):
        self.rows = {}
        self.acknowledged = set()

    def on_acknowledgement(self, server, record, *_):
        self.acknowledged.add(record)

    def __getattr__(self, name):
        return lambda *_: None


def _start_process(world, name):
    pod = world.pods[name] = world.network.names[name] = Pod(world, name, name, world.shape.options(name))
    process = pod.start_process()
    process.loop = world.loops[0]
    return process


class SimulatedServer(Server):
    def __init__(self, world, name):
        process = _start_process(world, name)
        super().__init__(name, process.host)
        self.pod, self._world, self._clients = process.pod, world, world.invariants

    def endpoint_of(self, other):
        return f"{other.name}:5432"

    def cut_from(self, other):
        self._world.cut(self.pod, other.pod)

    def reconnect_to(self, other):
        self._world.mend(self.pod, other.pod)

    async def commit(self, row):
        server, acknowledged = self.pod.server, self._clients.acknowledged
        written = len(server.data.wal)
        server.commit()
        if len(server.data.wal) == written:
            return False
        record = server.data.wal[-1]
        self._clients.rows[record] = row
        await until(lambda: record in acknowledged or not server.is_alive, "the commit ends")
        return record in acknowledged

    async def rows(self):
        server, rows = self.pod.server, self._clients.rows
        assert server.is_ready and not server.data.damage
        visible = server.data.wal[: server.replayed if server.is_standby else server.data.flushed]
        return {rows[record] for record in visible if record in rows and record not in server.unconfirmed}

    async def pause_replay(self):
        self.pod.server.is_paused = True

    async def block_replay_with_query(self, primary):
        self.pod.server.has_conflict = True

    async def fill_segment(self):
        for _ in range(SEGMENT_SIZE // RECORD_SIZE):
            await self.commit(0)

    def kill_postmaster(self):
        self.pod.server.end("was killed")

    def freeze(self, is_frozen):
        self.pod.freeze_postgres(is_frozen)


class SimulatedMachines(Machines):
    def __init__(self, world, cleanups):
        self._world = world
        self._cleanups = cleanups
        self._template = None

    async def add(self, name, *, has_data=True):
        server = SimulatedServer(self._world, name)
        self._cleanups.push_async_callback(server.close)
        if has_data:
            if not self._template:
                self._template = SimulatedServer(self._world, "template")
                await self._template.bootstrap()
            server.pod.volume.data = self._template.pod.volume.data.copy()
        return server


class SimulatedControlPlane(ControlPlane):
    def __init__(self, world, cleanups):
        super().__init__()
        self._world, self._store = world, world.store
        self._store.pods = {}
        self._holds_requests_of = set()
        world.network.interceptors.append(self._delay)
        cleanups.push_async_callback(self.tasks.close)

    def _delay(self, message):
        is_held = message.sender.pod.name in self._holds_requests_of
        return Fate(request_delay=_HELD_SECONDS, reply_delay=NEVER) if is_held else None

    def add_member(self, name):
        self._store.set_pod(name, UNLABELLED)
        return _start_process(self._world, name).backend

    def terminate_member(self, name):
        self._store.set_pod(name, replace(self._store.pods[name], is_terminating=True))

    def remove_member(self, name):
        self._store.set_pod(name, None)

    def delete_lease(self):
        self._store.delete_lease()

    def hold_requests(self, name):
        self._holds_requests_of.add(name)

    def hold_replies(self, name):
        self._world.network.link(name, STORE).loses_replies = True

    def heal(self, name):
        self._holds_requests_of.discard(name)
        self._world.network.link(name, STORE).mend()
        self._world.note_change()


def run(story, driver):
    async def main(world):
        async with AsyncExitStack() as cleanups:
            await story(driver(world, cleanups))

    for seed in _SEEDS:
        with World(Shape(members="z", has_clients=False, wal_keeps=0), seed, checks=False) as world:
            world.invariants = _Clients()
            world.pods["z"].start_process().complete(main(world), timeout=10 * PATIENCE)
