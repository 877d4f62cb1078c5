"""What becomes of a data directory that an outside tool restored. It is settled before any role is.

Its recovery ends on a new timeline, which every other member would then follow. So it waits while one takes writes.
"""

import asyncio
import logging

from agent.cluster.context import Cluster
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


async def settle_prepared_data(cluster: Cluster) -> None:
    """Returns once the data is an ordinary primary's or standby's. Until then the status says why not."""
    member, backoff = cluster.member, Backoff(2, 30)
    while not (member.intent.is_rewinding or member.intent.reinit) and member.data.is_prepared():
        await member.changed.until(lambda: not member.intent.is_fenced and not member.data.is_moving(), None)
        try:
            await _settle(cluster)
        except (OperationalError, OSError) as error:
            member.wait_for(Phase.FAILED, redact(explain(error, log)))
            await asyncio.sleep(backoff.next_delay())
        member.observer.forget_data()
        member.changed.notify()


async def _settle(cluster: Cluster) -> None:
    member = cluster.member
    restore = member.host.outside_restore
    target = restore.target()
    if primary := await _live_primary(cluster):
        if target or restore.has_begun():
            raise OperationalError(
                f"PGDATA is to be recovered to {target or 'the end of WAL'}, which would replace what the primary "
                f"{primary.name} has written since; stop every other member to go on, or empty PGDATA to clone it"
            )
        await _become_replica(cluster, primary)
        return
    restore.check_may_recover()
    role = Role.PRIMARY if member.intent.role is Role.PRIMARY else None
    await _forget_earlier_data(cluster, role, None)
    member.wait_for(Phase.RESTORING, f"recovering the restored data to {target or 'the end of WAL'}")
    await restore.recover(member.live.config.parameters)


async def _live_primary(cluster: Cluster) -> Report | None:
    member = cluster.member
    could_have_peers = member.settings.is_clustered or member.settings.control_plane != "none"
    deadline = clock.now() + (_LISTEN_SECONDS if could_have_peers else 0)
    while True:
        await cluster.peers.ask()
        for report in cluster.peers.live_reports():
            if report.may_write and report.system_id == member.observer.system_id:
                return report
        if clock.now() >= deadline:
            return None
        await asyncio.sleep(0.5)


async def _become_replica(cluster: Cluster, primary: Report) -> None:
    """The end of WAL is wherever the primary is."""
    await _forget_earlier_data(cluster, Role.REPLICA, primary.address)
    await cluster.member.host.outside_restore.make_standby()
    log.info("the restored data has no recovery target, and becomes a replica of %s", primary.name)


async def _forget_earlier_data(cluster: Cluster, role: Role | None, upstream: str | None) -> None:
    member = cluster.member
    old = member.intent
    member.intend(
        Intent(role=role, upstream=upstream, volume=old.volume, reserved=old.reserved, is_fenced=old.is_fenced)
    )
    await member.record_intent()
