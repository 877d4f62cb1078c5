"""Asks the primary to prepare for this member's clone or rewind."""

from agent.client import CallFailed
from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.peers.reports import ReportBuilder
from agent.rules.replication import WalSource
from agent.system import clock
from agent.wire.join import JoinReply
from agent.wire.peer import JoinRequest

_FIRST_TIMEOUT_SECONDS = 10
_LAST_TIMEOUT_SECONDS = 320


async def ask_to_join(peers: PeerRegistry, reports: ReportBuilder, primary: WalSource) -> JoinReply:
    """The primary may need minutes for a checkpoint, and that looks the same as a lost reply. So the call is made
    again, which does no harm, with twice the time limit each time."""
    timeout = _FIRST_TIMEOUT_SECONDS
    while True:
        request, asked_at = JoinRequest(report=reports.from_memory()), clock.now()
        try:
            return await peers.call(primary.address, "/peer/v1/join", request, JoinReply, timeout)
        except CallFailed as error:
            has_timed_out = clock.now() - asked_at > timeout / 2 and not error.never_sent
            if not has_timed_out or timeout >= _LAST_TIMEOUT_SECONDS:
                raise
        timeout *= 2
