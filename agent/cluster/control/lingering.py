"""Keeps a deleted Pod's address alive until the Services have stopped leading to it.

The address goes when the agent exits. A client that is sent there afterwards gets no answer, and hangs for as long as
its own time limit allows. Until then it is refused at once, and tries again.
"""

import asyncio
import logging

from agent.control.interfaces import Discovery
from agent.member.member import Member
from agent.wire.status import Role

log = logging.getLogger(__name__)
# kube-proxy rests for a second after each change, and the EndpointSlice controller retries after a second.
_LINGER_SECONDS = 3


async def linger(member: Member, discovery: Discovery) -> None:
    """Call it last, with every port closed, so that the other members already take this one for gone."""
    own = (discovery.by_name or {}).get(member.settings.name)
    # Where nobody took the role over, the cluster may be waiting for this Pod's replacement.
    if not own or not own.is_terminating or member.intent.role is Role.PRIMARY:
        return
    if seconds := member.shutdown.seconds_left(_LINGER_SECONDS):
        log.info("stopped; exiting in %.0fs, once Services no longer lead to this Pod", seconds)
        await asyncio.sleep(seconds)
