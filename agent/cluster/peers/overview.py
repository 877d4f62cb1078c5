"""`GET /cluster` and `/cluster/history`: what the members say now, asked for afresh."""

import asyncio

from pydantic import ValidationError

from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.peers.sharing import StateSharing
from agent.cluster.shared_state import SharedStateStore
from agent.member.member import Member
from agent.rules.shared import history
from agent.status import StatusBuilder
from agent.wire.base import rfc3339
from agent.wire.errors import OperationalError
from agent.wire.shared import HistoryReply
from agent.wire.status import ClusterReply, SilentMember, Status

_CALL_SECONDS = 1.5


class Overview:
    def __init__(
        self,
        member: Member,
        peers: PeerRegistry,
        status: StatusBuilder,
        shared: SharedStateStore,
        sharing: StateSharing,
    ) -> None:
        self._member = member
        self._peers = peers
        self._status = status
        self._shared = shared
        self._sharing = sharing

    async def describe(self) -> ClusterReply:
        return await _describe_cluster(self._member, self._peers, self._status, self._shared)

    async def history(self) -> HistoryReply:
        await self._sharing.exchange_with_all()
        return HistoryReply(changes=history(self._shared.value))


async def _describe_cluster(
    member: Member, peers: PeerRegistry, own_status: StatusBuilder, shared: SharedStateStore
) -> ClusterReply:
    def name_of(address: str) -> str | None:
        if report := peers.last_reports([address])[address]:
            return report.name
        return next((known.name for known in peers.known.members if known.address == address), None)

    async def ask(address: str) -> Status | SilentMember:
        try:
            return Status.model_validate(await peers.send("GET", address, "/pg/status", timeout=_CALL_SECONDS))
        except OperationalError as error:
            return SilentMember(address=address, error=str(error), name=name_of(address))
        except ValidationError:
            return SilentMember(
                address=address, error="its status cannot be read by this release", name=name_of(address)
            )

    async def ask_self() -> Status | SilentMember:
        return (await own_status.snapshot()).status

    replies = await asyncio.gather(*map(ask, peers.addresses()), ask_self())
    statuses = {reply.name: reply for reply in replies if isinstance(reply, Status)}
    heard = {status.address for status in statuses.values()}
    silent = [reply for reply in replies if isinstance(reply, SilentMember) and reply.address not in heard]
    own_id = member.observer.system_id
    primaries = [status for status in statuses.values() if status.is_primary and own_id in (None, status.system_id)]
    primary = max(primaries, key=lambda status: status.timeline, default=None)
    until = shared.value.pause.until if shared.is_paused else None
    return ClusterReply(
        standby_leader=next((status.address for status in statuses.values() if status.is_standby_leader), None),
        paused=shared.is_paused,
        paused_until=rfc3339(until) if until else None,
        primary=primary.address if primary else None,
        members=[*(statuses[name] for name in sorted(statuses)), *silent],
    )
