"""`GET /cluster`: every member's own status, asked for afresh."""

import asyncio

from pydantic import ValidationError

from agent.cluster.peers.registry import PeerRegistry
from agent.member.member import Member
from agent.status import StatusBuilder
from agent.wire.errors import OperationalError
from agent.wire.status import ClusterReply, SilentMember, Status

_CALL_SECONDS = 1.5


async def describe_cluster(member: Member, peers: PeerRegistry, own_status: StatusBuilder) -> ClusterReply:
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
    return ClusterReply(
        primary=primary.address if primary else None, members=[*(statuses[name] for name in sorted(statuses)), *silent]
    )
