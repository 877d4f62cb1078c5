"""Keeps this member's copy of the shared state equal to the others'."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from agent.cluster.peers.registry import Peer, PeerRegistry
from agent.cluster.shared_state import SharedStateStore
from agent.member.member import Member
from agent.rules.shared import merge
from agent.system.waiting import PeriodicTask
from agent.wire.errors import OperationalError
from agent.wire.shared import SharedState

_INTERVAL_SECONDS = 60
_CALL_SECONDS = 1


class StateSharing:
    def __init__(self, member: Member, store: SharedStateStore, peers: PeerRegistry) -> None:
        self._member = member
        self._store = store
        self._peers = peers
        self._exchanged: dict[str, object] = {}
        """For each member, the two digests after the last exchange. Its report is stale for a while after that."""
        self.task = PeriodicTask("sharing the cluster's state", self._run_once, _INTERVAL_SECONDS)
        member.changed.listen(self._on_change)

    def _on_change(self) -> None:
        if self._peers.may_call and self._differing():
            self.task.wake()

    def _state_of(self, peer: Peer) -> object:
        return peer.report and (peer.report.session, peer.report.shared_digest, self._store.digest)

    def _differing(self) -> list[Peer]:
        own, system_id = self._store.digest, self._store.value.system_id
        return [
            peer
            for peer in self._peers.live().values()
            if peer.report
            and peer.report.shared_digest not in (None, own)
            and (None in (system_id, peer.report.system_id) or system_id == peer.report.system_id)
            and self._exchanged.get(peer.report.name) != self._state_of(peer)
        ]

    async def _run_once(self) -> float | None:
        differing = self._differing()
        return None if len(await self.exchange(differing)) == len(differing) else _CALL_SECONDS

    async def exchange(self, peers: Iterable[Peer]) -> list[str]:
        """Returns the members that have everything that this one had before the call."""

        async def exchange_with(peer: Peer) -> str | None:
            if not (report := peer.report) or report.shared_digest is None:
                return None
            with suppress(OperationalError):
                sent = self._store.value
                theirs = await self._peers.call(peer.address, "/peer/v1/shared", sent, SharedState, _CALL_SECONDS)
                was_current = self._store.value is sent
                self._store.apply(merge, theirs)
                if was_current:
                    self._exchanged[report.name] = self._state_of(peer)
                return report.name
            return None

        return [name for name in await asyncio.gather(*map(exchange_with, peers)) if name]

    async def exchange_with_all(self) -> list[str]:
        return await self.exchange(self._peers.live().values())

    async def answer(self, theirs: SharedState) -> SharedState:
        before = self._store.value
        self._store.apply(merge, theirs)
        # The caller may tell a person that a pause holds. A member whose disk fails still keeps it in memory.
        if self._store.value is not before:
            with suppress(OperationalError):
                await self._store.flush()
        return self._store.value
