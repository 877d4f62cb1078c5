"""The steps that start, stop and promote the server."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from agent.member.replay import free_replay
from agent.member.state import Member
from agent.postgres.postmaster import ShutdownTimeouts
from agent.postgres.session import SqlError
from agent.system import clock
from agent.system.waiting import poll
from agent.wire.errors import OperationalError
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
# A fast shutdown refuses commits at once. What takes time is its checkpoint, and cutting that short loses nothing.
_SHUTDOWN_SECONDS = 60
_HANDOVER_SHUTDOWN_SECONDS = 15
_LEASE_LOST_SHUTDOWN = 0.1
_NUDGE_SECONDS = 0.01
_STEADY_SECONDS = 10


async def find_wal_end(member: Member) -> None:
    if not (control := member.observer.read_control()):
        return
    end = None
    # A replica that is no candidate confirms no commit, and may hold hours of WAL that it is not to replay yet.
    if member.settings.candidate or member.intent.role is not Role.REPLICA:
        end = await member.data.find_wal_end(control)
    member.observer.note_wal_end(control, end)


async def start_primary(member: Member, may_start: Callable[[], Awaitable[bool]]) -> None:
    if not member.observer.read_control():
        raise OperationalError(f"{member.data.path}/global/pg_control is missing or damaged; promote a replica")
    if not member.observer.is_wal_end_due and await may_start():
        member.limit_overrides = {}
        await _start(member, Role.PRIMARY)


async def start_standby(member: Member) -> None:
    await member.archive.secure_backlog()
    control = member.observer.read_control()
    if not control:
        raise OperationalError(f"{member.data.path}/global/pg_control is missing or damaged; run `pgpod reinit`")
    await member.data.prepare_standby(control)
    configured = member.host.config.configured_limits(member.live.config)
    # The files may hide a lower value in an include, so after a failed start all are pinned.
    member.limit_overrides = {
        name: max(needed, configured[name])
        for name, needed in control.limits.items()
        if needed > configured[name] or member.crashes_in_a_row > 1
    }
    await _start(member, Role.REPLICA)


async def _start(member: Member, role: Role) -> None:
    if not member.activity or member.activity[0] not in (Phase.DEMOTING, Phase.RESTARTING, Phase.PROMOTING):
        member.announce(Phase.STARTING, f"PostgreSQL is starting as a {role}, and recovers first if it must")
    if problem := await member.data.missing_tablespace():
        raise OperationalError(f"PostgreSQL is not started: {problem}")
    await member.postmaster.prepare_launch()
    if member.is_disk_full and not member.archive.status().pending_segments:
        member.data.release_reserve()
    if role is Role.PRIMARY and not member.has_consent:
        return
    member.render()
    member.wants_restart = False
    member.live.note_launch()
    member.postmaster.launch(member.limit_overrides)
    member.note_start(role)


async def stop(member: Member, *, is_for_rewind: bool) -> None:
    postmaster = member.postmaster
    has_crashed = not postmaster.is_alive and not postmaster.is_stopping
    if is_for_rewind:
        # After a restartpoint, the shutdown records how far replay came; pg_rewind goes by that.
        with suppress(SqlError):
            await member.database.checkpoint(_SHUTDOWN_SECONDS)
    await postmaster.stop(_patience(member), on_clean=member.changed.notify)
    if has_crashed:
        _note_crash(member)
    elif postmaster.was_ready:
        member.crashes_in_a_row = member.failed_starts = 0
    postmaster.forget()
    member.started_as = None
    member.observer.forget_server()


def _patience(member: Member) -> ShutdownTimeouts:
    intent, settings = member.intent, member.settings
    began = clock.now()
    was_primary = member.started_as is Role.PRIMARY

    def in_all() -> float:
        limit = min(member.stop_deadline - began, _HANDOVER_SHUTDOWN_SECONDS if intent.handover else _SHUTDOWN_SECONDS)
        if was_primary and settings.uses_lease:
            # The Lease is renewed during a planned shutdown; where that fails, the end is near.
            grace = settings.lease_duration * _LEASE_LOST_SHUTDOWN
            limit = min(limit, member.lease_deadline + grace - began)
        return limit

    # The agent drains its own archive, but only PostgreSQL can run an archive_command of the data directory's.
    for_archiver = 0.3 if settings.archives else 5
    if intent.handover:
        senders = member.observer.senders
        spared = [sender["pid"] for sender in senders if sender["applicationName"] == intent.handover.name]
        return ShutdownTimeouts(in_all, for_replicas=0.08, for_archiver=0, spared_senders=spared)
    return ShutdownTimeouts(in_all, for_archiver=for_archiver if intent.role is Role.PRIMARY else 0)


def _note_crash(member: Member) -> None:
    postmaster = member.postmaster
    end = postmaster.describe_end()
    log.error("%s", end)
    member.restarts += 1
    if postmaster.was_ready and clock.now() - postmaster.started_at > _STEADY_SECONDS:
        member.crashes_in_a_row = member.failed_starts = 0
    member.crashes_in_a_row += 1
    member.note_failed_start()
    has_refused_to_start = postmaster.has_refused_to_start
    if has_refused_to_start and not member.is_disk_full and member.live.fall_back(end, to_last_start=True):
        return
    if member.crashes_in_a_row > 2 or has_refused_to_start or member.is_disk_full:
        member.failure = end
    member.activity = Phase.STARTING, f"starting again after this: {end}"


async def promote(member: Member) -> None:
    member.announce(Phase.PROMOTING, "PostgreSQL is ending recovery")
    observer, postmaster = member.observer, member.postmaster
    if problem := await member.data.missing_tablespace():
        # A member whose server is down is no candidate, so another gets its turn.
        postmaster.begin_stop()
        raise OperationalError(f"it is not promoted: {problem}")
    if not observer.sample:
        await observer.refresh()
    place = observer.position
    assert place
    await member.data.prepare_promotion(place.history, member.intent.led_timeline)
    if not member.has_consent:
        return
    if member.guidance.synchronous_replicas:
        member.configure()
    member.started_as = Role.PRIMARY
    try:
        await postmaster.request_promotion()
    except OSError:
        # It counts as a primary by now, and so would never be told to promote again.
        postmaster.begin_stop()
        raise

    next_nudge = clock.now() + _NUDGE_SECONDS

    async def is_over() -> bool:
        nonlocal next_nudge
        sample = await observer.refresh()
        has_ended = not member.data.is_standby()
        if not has_ended and clock.now() > next_nudge:
            await free_replay(member)
            postmaster.wake_replay()
            next_nudge = clock.now() + 10 * _NUDGE_SECONDS
        return not postmaster.is_ready or (sample.is_primary if sample else has_ended)

    await poll(is_over, float("inf"))
    member.activity = None
