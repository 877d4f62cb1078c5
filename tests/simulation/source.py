"""The fake `Source`: the PostgreSQL of the pods that PGPOD_STANDBY_OF names, here as `host,host…`."""

import asyncio

from agent.rules.replication import PROMOTED_ON
from agent.rules.source import NoAnswer, SourceServer, SourceView
from agent.wire.errors import OperationalError
from tests.simulation.volume import count_at, position_of

_LOOK_SECONDS = 2


class FakeSource:
    database = "postgres"

    def __init__(self, process):
        self._pod, self._network = process.pod, process.world.network
        self.description = process.pod.options["standby_of"]

    async def _connect(self, endpoint):
        """The server, or why there is none."""
        pod = self._network.resolve(endpoint)
        await asyncio.sleep(4 * self._network.link(self._pod.host, pod.host).stream_latency())
        server = pod.server
        if not self._network.reaches_postgres(self._pod, pod) or (server and server.hangs_new_connections):
            await asyncio.sleep(_LOOK_SECONDS)
            return NoAnswer(endpoint, "the connection timed out")
        if not server or not server.is_alive:
            return NoAnswer(endpoint, "Connection refused")
        return server if server.is_ready else NoAnswer(endpoint, "it is starting up or shutting down", is_there=True)

    async def _look_at(self, endpoint):
        if isinstance(server := await self._connect(endpoint), NoAnswer):
            return server
        data, shown = server.data, server.pod.process.host.config.more_parameters
        promoted_on = 0 if server.is_standby else int(shown.get(PROMOTED_ON, 0))
        history, end = data.history(server.timeline), position_of(server.sendable)
        return SourceServer(endpoint, data.system_id, 17, history, end, not server.is_standby, promoted_on)

    async def look(self, *, is_thorough):
        found = await asyncio.gather(*(self._look_at(f"{host}:5432") for host in self.description.split(",")))
        return SourceView(*([one for one in found if isinstance(one, kind)] for kind in (SourceServer, NoAnswer)))

    async def ensure_slot(self, endpoint, name, *, afresh):
        if isinstance(server := await self._connect(endpoint), NoAnswer):
            raise OperationalError(f"the slot {name} cannot be made on the source {endpoint}: {server.why}")
        if afresh or name not in server.data.slots:
            server.data.slots[name] = server.data.checkpoint.index

    async def lacks_wal(self, endpoint, history, position):
        server = await self._connect(endpoint)
        return not isinstance(server, NoAnswer) and count_at(position) < server.data.oldest

    async def why_member_refuses(self, endpoints):
        return None
