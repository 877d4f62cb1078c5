"""The steps that make or replace the data: bootstrap, clone, rewind, and set aside."""

import logging
from collections.abc import Awaitable, Callable

from agent.member.state import Member
from agent.rules.divergence import fork_passed
from agent.rules.replication import WalSource
from agent.wire.errors import OperationalError
from agent.wire.join import JoinReply
from agent.wire.lsn import format_lsn
from agent.wire.status import Phase

log = logging.getLogger(__name__)
Join = Callable[[WalSource], Awaitable[JoinReply]]


async def found(member: Member) -> None:
    await member.host.provisioner.stage_new_cluster(member.live.config.parameters, member.announce)
    await member.host.provisioner.move_in()


async def _join(member: Member, join: Join) -> tuple[WalSource, JoinReply]:
    source = member.guidance.primary
    assert source
    report = await join(source)
    if not report.is_primary or member.intent.system_id not in (None, report.system_id):
        raise OperationalError(f"{source.address} is no longer this cluster's primary")
    return source, report


async def _record(member: Member, **changes: object) -> None:
    member.intend(member.intent.replace(**changes))
    await member.record_intent()


async def clone(member: Member, join: Join) -> None:
    provisioner = member.host.provisioner
    assert member.guidance.primary
    member.announce(Phase.CLONING, f"copying {member.guidance.primary.address} with pg_basebackup", 0)
    await provisioner.clear_staging()
    source, reply = await _join(member, join)
    await provisioner.stage_clone(source, reply, member.show_progress)
    await _record(member, system_id=reply.system_id, lineage=reply.lineage, led_timeline=0)
    member.has_caught_up, member.beyond_repair = False, None
    await provisioner.move_in()


async def rewind(member: Member, join: Join) -> None:
    provisioner = member.host.provisioner
    member.announce(Phase.REWINDING, "saving the WAL that the primary does not have")
    source, reply = await _join(member, join)
    place = member.observer.position
    if not place or (fork := fork_passed(place.history, place.replayed, reply)) is None:
        return
    await member.archive.secure_backlog(copy=True)
    saved = await provisioner.save_diverged_wal(place.history, fork, member.observer.segment_size)
    log.warning("rewinding to %s; the WAL past that point is saved in %s", format_lsn(fork), saved)
    member.announce(Phase.REWINDING, f"running pg_rewind against {source.address}; discarded WAL is in {saved}", 0)
    member.has_caught_up = False

    async def record_rewinding(is_rewinding: bool) -> None:
        try:
            await _record(member, is_rewinding=is_rewinding)
        except OperationalError:
            member.intend(member.intent.replace(is_rewinding=False))
            raise

    restore_command = member.archive.parameters().get("restore_command")
    if cause := await provisioner.rewind(source, reply, restore_command, member.show_progress, record_rewinding):
        member.beyond_repair = f"it cannot be rewound ({cause})"
        return
    await _record(member, is_rewinding=False, lineage=reply.lineage, led_timeline=0)
    member.observer.forget_data()
    place = member.observer.position
    if not place or fork_passed(place.history, place.replayed, reply):
        member.beyond_repair = "pg_rewind left it past the fork"


async def set_aside(member: Member) -> None:
    intent, provisioner = member.intent, member.host.provisioner
    why = "reinit was asked for" if intent.reinit else member.beyond_repair or "a rewind was cut short"
    if intent.reinit != "discard" and not member.data.is_empty():
        primary_bytes = member.primary_report.data_bytes if member.primary_report else 0
        size, is_asked = member.observer.segment_size, bool(intent.reinit)
        if obstacle := await provisioner.why_no_room_to_set_aside(primary_bytes, size, is_asked=is_asked):
            raise OperationalError(
                f"the data must be cloned again, since {why}, but {obstacle}, "
                "or run `pgpod reinit --discard` to delete the old data"
            )
    member.announce(Phase.CLONING, f"setting the data aside to clone again, since {why}")
    await member.archive.secure_backlog(copy=True)
    await provisioner.set_aside(
        is_asked=bool(intent.reinit), discards=intent.reinit == "discard", is_half_rewound=intent.is_rewinding
    )
    member.observer.forget_data()
    member.beyond_repair = None
    system_id = None if intent.reinit else intent.system_id
    await _record(member, reinit=None, is_rewinding=False, led_timeline=0, lineage={}, system_id=system_id)
