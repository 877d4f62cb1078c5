"""What becomes of a data directory that an outside tool restored. It is settled before any role is.

Its recovery ends on a new timeline, which every other member would then follow. So it waits while one takes writes.
"""

import asyncio
import logging

from agent.cluster.context import Cluster
from agent.member.intent import Intent
from agent.postgres import prepared
from agent.postgres.data_directory import is_moving, mark_as_standby
from agent.system import clock
from agent.system.files import sync_path
from agent.system.log import redact
from agent.system.waiting import Backoff, explain, finish_in_thread
from agent.wire.errors import OperationalError
from agent.wire.peer import Report
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
# Time for the control plane to list the members, and for them to answer.
_LISTEN_SECONDS = 3


async def settle_prepared_data(cluster: Cluster) -> None:
    """Returns once the data is an ordinary primary's or standby's. Until then the status says why not."""
    member, backoff = cluster.member, Backoff(2, 30)
    while not (member.intent.is_rewinding or member.intent.reinit) and prepared.is_prepared(member.layout.pgdata):
        await member.changed.until(lambda: not member.intent.is_fenced and not is_moving(member.layout), None)
        try:
            await _settle(cluster)
        except (OperationalError, OSError) as error:
            member.wait_for(Phase.FAILED, redact(explain(error, log)))
            await asyncio.sleep(backoff.next_delay())
        member.observer.forget_data()
        member.changed.notify()


async def _settle(cluster: Cluster) -> None:
    from agent.archive.restore.outside_recovery import OutsideRecovery

    member = cluster.member
    pgdata, settings = member.layout.pgdata, member.settings
    own_file = settings.postgres_config_file or pgdata / "postgresql.conf"
    wanted = prepared.recovery_settings(own_file, pgdata / "postgresql.auto.conf")
    target = prepared.target_in(wanted)
    _check_is_to_be_opened(cluster, wanted)
    if primary := await _live_primary(cluster):
        if target or (pgdata / prepared.UNDER_WAY).exists():
            raise OperationalError(
                f"PGDATA is to be recovered to {target or 'the end of WAL'}, which would replace what the primary "
                f"{primary.name} has written since; stop every other member to go on, or empty PGDATA to clone it"
            )
        await _become_replica(cluster, primary)
        return
    if settings.archive_command and prepared.is_not_to_archive(pgdata):
        raise OperationalError(
            "PGDATA was restored with archive_mode = off, and PGPOD_ARCHIVE_COMMAND would archive it all the same, "
            "perhaps into its source's repository; unset that setting, or, if the repository is this cluster's own, "
            "delete that line from postgresql.auto.conf"
        )
    role = Role.PRIMARY if member.intent.role is Role.PRIMARY else None
    await _forget_earlier_data(cluster, role, None)
    member.wait_for(Phase.RESTORING, f"recovering the restored data to {target or 'the end of WAL'}")
    recovery = OutsideRecovery(settings, member.layout, member.programs, member.children)
    await recovery.run(wanted, member.live.config.parameters)


def _check_is_to_be_opened(cluster: Cluster, wanted: dict[str, str]) -> None:
    pgdata = cluster.member.layout.pgdata
    if not any((pgdata / name).exists() for name in (prepared.RECOVERY_SIGNAL, prepared.UNDER_WAY, "standby.signal")):
        raise OperationalError(
            f"PGDATA is a base backup without its WAL; to recover it, create {pgdata / prepared.RECOVERY_SIGNAL}, "
            "after adding any recovery target to postgresql.auto.conf. Never delete backup_label"
        )
    # A tool that has just restored leaves a command or a target. Without either, the old target may still be meant.
    if not (prepared.target_in(wanted) or "restore_command" in wanted) and (old := prepared.disabled_target(pgdata)):
        raise OperationalError(
            f"PGDATA is to be recovered, and its postgresql.auto.conf has {old} commented out; "
            "remove the comment mark to stop there, or delete that line to recover to the end of WAL"
        )
    action = wanted.get("recovery_target_action", "promote").lower()
    if prepared.target_in(wanted) and action != "promote":
        raise OperationalError(
            f"PGDATA was restored with recovery_target_action = {action}, and pgpod can only open it at the target; "
            "set that to promote in postgresql.auto.conf, or inspect the data with a plain PostgreSQL first"
        )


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
    layout = cluster.member.layout
    await _forget_earlier_data(cluster, Role.REPLICA, primary.address)

    def convert() -> None:
        mark_as_standby(layout, layout.pgdata)
        (layout.pgdata / prepared.RECOVERY_SIGNAL).unlink(missing_ok=True)
        sync_path(layout.pgdata)

    await finish_in_thread(convert)
    log.info("the restored data has no recovery target, and becomes a replica of %s", primary.name)


async def _forget_earlier_data(cluster: Cluster, role: Role | None, upstream: str | None) -> None:
    member = cluster.member
    old = member.intent
    member.intend(
        Intent(role=role, upstream=upstream, volume=old.volume, reserved=old.reserved, is_fenced=old.is_fenced)
    )
    await member.record_intent()
