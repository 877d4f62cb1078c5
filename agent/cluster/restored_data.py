"""What becomes of a data directory that an outside tool restored. That is settled before any role is decided.

Its recovery ends on a new timeline, which every other member would then follow. So it waits while one takes writes.
"""

import asyncio
import logging
from collections.abc import Callable

from agent.cluster.peers.registry import PeerRegistry
from agent.member.member import Member
from agent.rules import timings
from agent.rules.control import Wait
from agent.rules.intent import Intent
from agent.system import clock
from agent.system.log import redact
from agent.system.waiting import Backoff, explain
from agent.wire.errors import OperationalError
from agent.wire.peer import Report
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
# Time for the control plane to list the members, and for them to answer.
_LISTEN_SECONDS = 3


async def settle_restored_data(member: Member, peers: PeerRegistry, show: Callable[[Wait], None]) -> None:
    """Returns once the data is an ordinary primary's or standby's. Until then the status says why not."""
    backoff = Backoff(2, 30)
    while not (member.intent.is_rewinding or member.intent.reinit) and member.data.is_prepared():
        await member.changed.until(lambda: not member.intent.is_fenced and not member.data.is_moving(), None)
        try:
            await _settle(member, peers, show)
        except (OperationalError, OSError) as error:
            show(Wait(redact(explain(error, log)), Phase.FAILED))
            await asyncio.sleep(backoff.next_delay())
        member.observer.forget_data()
        member.changed.notify()


async def _settle(member: Member, peers: PeerRegistry, show: Callable[[Wait], None]) -> None:
    restore = member.host.outside_restore
    target = restore.target()
    if primary := await _live_primary(member, peers):
        if target or restore.has_begun():
            raise OperationalError(
                f"PGDATA is to be recovered to {target or 'the end of WAL'}, which would replace what the primary "
                f"{primary.name} has written since; stop every other member to go on, or empty PGDATA to clone it"
            )
        # With no target it recovers to the end of WAL, which is wherever the primary is.
        member.intents.apply(Intent.for_restored_data, Role.REPLICA, primary.address)
        await member.intents.flush()
        await restore.make_standby()
        log.info("the restored data has no recovery target, and becomes a replica of %s", primary.name)
        return
    restore.check_may_recover()
    member.intents.apply(Intent.for_restored_data, Role.PRIMARY if member.intent.role is Role.PRIMARY else None, None)
    await member.intents.flush()
    show(Wait(f"recovering the restored data to {target or 'the end of WAL'}", Phase.RESTORING))
    await restore.recover(member.live.config.parameters)


async def _live_primary(member: Member, peers: PeerRegistry) -> Report | None:
    could_have_peers = member.settings.may_have_peers
    deadline = clock.now() + (_LISTEN_SECONDS if could_have_peers else 0)
    while True:
        await peers.ask()
        for report in peers.live_reports():
            if report.may_write and report.system_id == member.observer.system_id:
                return report
        if clock.now() >= deadline:
            return None
        await asyncio.sleep(timings.RETRY)
