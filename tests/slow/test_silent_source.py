"""Behind a sidecar, a connection to a dead peer stays open and says nothing. Here a relay plays the sidecar."""

import asyncio
import os
import signal
import threading
from contextlib import suppress

import pytest

from agent.host.copy_watch import GIVE_UP_SECONDS
from agent.system.processes import server_processes
from tests.harness.ports import free_port
from tests.harness.waiting import throughout, until

# Far below the 900 s that a program is allowed to be silent for.
PATIENCE = 150


class Sidecar:
    """Before a member's PostgreSQL. Once a `trigger` has passed, it keeps the open connections and relays no more."""

    def __init__(self, cluster, member):
        self.trigger = None
        self.silences_new_ones = False
        self._silent_ones, self._open = set(), set()
        self._loop = asyncio.new_event_loop()
        self._target, port = member.pgport, free_port()
        member.env["PGPOD_PG_ADDRESS"] = f"127.0.0.1:{port}"
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", port))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        cluster.cleanups.callback(lambda: asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(10))

    @property
    def has_struck(self):
        return bool(self._silent_ones)

    async def _serve(self, reader, writer):
        async def pump(source, sink):
            with suppress(OSError):
                while chunk := await source.read(1 << 16):
                    if self.trigger and self.trigger in chunk:
                        self.trigger, self._silent_ones = None, set(self._open)
                    if writer in self._silent_ones or (self.silences_new_ones and self.has_struck):
                        await asyncio.Event().wait()
                    sink.write(chunk)
                    await sink.drain()
            sink.close()

        self._open.add(writer)
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            self._open.add(far_writer)
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))
        writer.close()

    async def _close(self):
        self._server.close()
        for end in self._open:
            end.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        self._loop.call_later(0.1, self._loop.stop)


@pytest.mark.parametrize("peer_stays_away", [True, False])
def test_a_clone_starts_over(cluster, peer_stays_away):
    a, b = cluster.plan(2)
    sidecar = Sidecar(cluster, a)
    sidecar.trigger, sidecar.silences_new_ones = b"PG_VERSION", peer_stays_away
    a.start(), b.start()

    until(lambda: "the clone starts over, since" in b.logs(), "the clone is given up", PATIENCE)
    sidecar.silences_new_ones = False

    assert cluster.settle() is a


@pytest.mark.parametrize(("trigger", "has_written"), [(b"pg_ls_dir", False), (b"unnest", True)])
def test_a_rewind_ends_and_the_member_rejoins(cluster, trigger, has_written):
    a, b = cluster.plan(2)
    sidecar = Sidecar(cluster, b)
    cluster.launch([a, b])
    b.stop()
    a.sql("create table discarded as select 1")
    a.kill()
    b.start().wait_for(phase="running")
    b.post("/pg/promote", {"force": True}).ok()
    sidecar.trigger, sidecar.silences_new_ones = trigger, has_written
    a.start()

    until(lambda: "pg_rewind could not read from" in a.logs(), "the rewind is given up", PATIENCE)
    sidecar.silences_new_ones = False

    assert cluster.settle() is b
    assert a.value("select to_regclass('discarded')") is None
    assert bool(list(a.state.glob("set-aside/data-*"))) == has_written


def test_a_clone_waits_out_a_long_checkpoint(cluster):
    a, b = cluster.plan(2)
    cluster.launch([a, b])
    (checkpointer,) = (pid for pid, title in server_processes(a.pgdata).items() if "checkpointer" in title)
    os.kill(checkpointer, signal.SIGSTOP)
    b.post("/pg/reinit?wait=0s", {"discard": True})
    waiting = "select count(*) from pg_stat_progress_basebackup"
    until(lambda: a.value(waiting), "the clone waits for its checkpoint")

    throughout(lambda: "starts over" not in b.logs(), "the clone is not given up", GIVE_UP_SECONDS + 15)
    os.kill(checkpointer, signal.SIGCONT)

    assert cluster.settle() is a
