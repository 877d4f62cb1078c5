"""Finds out what became of a handover whose reply never came."""

from agent.cluster.context import Cluster
from agent.wire.errors import OperationalError
from agent.wire.peer import Reservation, RevokeReply, RevokeRequest
from agent.wire.status import Phase

_REVOKE_SECONDS = 1


async def settle_handover(cluster: Cluster) -> None:
    """A lost reply proves nothing. Only the candidate's durable word does, or the Lease."""
    member = cluster.member
    if not (handover := member.intent.handover):
        return
    if cluster.tenure:
        is_revoked = await cluster.tenure.retake()
    else:
        request = RevokeRequest(id=handover.id, candidate=handover.name)
        try:
            reply = await cluster.peers.call(handover.address, "/peer/v1/revoke", request, RevokeReply, _REVOKE_SECONDS)
            is_revoked = not reply.took_over
        except OperationalError:
            is_revoked = None
    if member.intent.handover != handover or is_revoked is None:
        return
    if is_revoked:
        resume(cluster)
    else:
        member.intend(member.intent.following(handover.address))


async def settle_forgotten_handover(cluster: Cluster) -> None:
    """One that outlived its operation, or its agent."""
    member = cluster.member
    await settle_handover(cluster)
    if handover := member.intent.handover:
        member.activity = None
        member.wait_for(
            Phase.WAITING_FOR_CONTROL_PLANE if cluster.tenure else Phase.WAITING_FOR_PEERS,
            f"{handover.name} was asked to take over, and this member stays closed until it is known whether it did"
            + ("" if cluster.tenure else "; if it is gone for good, run `pgpod promote --force`"),
        )


def resume(cluster: Cluster) -> None:
    member = cluster.member
    unused = Reservation(timeline=member.intent.reserved.timeline - 1, by=member.settings.name)
    member.intend(member.intent.replace(handover=None, reserved=unused))
