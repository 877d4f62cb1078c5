"""The steps that bring a replica's data into line with the primary: clone, rewind, and set aside."""

import errno
import logging
import os
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from agent.member.divergence import fork_passed
from agent.member.guidance import Source
from agent.member.state import Member, slot_name
from agent.postgres import data_directory, wal_directory
from agent.postgres.conf_text import assignments
from agent.postgres.control_file import read_control_file
from agent.postgres.primary_connection import open_primary
from agent.postgres.rewind_relay import RewindRelay
from agent.postgres.session import USUAL_DATABASE
from agent.postgres.timelines import History, history_name
from agent.settings.values import format_size
from agent.system.files import copy_durably, free_bytes, rename_durably, tree_bytes
from agent.system.waiting import finish_in_thread
from agent.wire.errors import Trouble
from agent.wire.lsn import format_lsn
from agent.wire.peer import Report
from agent.wire.status import Phase

log = logging.getLogger(__name__)
# Not the member's own name, under which a clone would count towards the synchronous quorum.
_COPY_NAME = "pgpod copy"
_PROGRESS = re.compile(r"\s*\d+/\d+ kB \((\d+)%\)")
_SILENCE_SECONDS = 900
_PLAIN_MESSAGES = {"LC_ALL": "C", "LANGUAGE": ""}
_REWIND_BEGINS_TO_WRITE = "need to copy"
# The failures before pg_rewind writes that say nothing about the data. Any other will only recur.
_PASSING_REWIND_FAILURES = (
    "could not connect",
    "connection to server",
    "from different systems",
    "out of memory",
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EROFS)),
)


Join = Callable[[Source], Awaitable[Report]]
"""Has the primary prepare for a clone or a rewind."""


async def _join(member: Member, join: Join) -> tuple[Source, Report]:
    source = member.guidance.primary
    assert source
    report = await join(source)
    if not report.is_primary or member.intent.system_id not in (None, report.system_id):
        raise Trouble(f"{source.address} is no longer this cluster's primary")
    member.config.write_credentials(member.secrets.read("replication_password"), member.certificates.pems)
    return source, report


def _show_progress(member: Member, line: str) -> None:
    if match := _PROGRESS.match(line):
        member.progress = int(match[1]) / 100
    else:
        log.info("%s", line)


async def clone(member: Member, join: Join) -> None:
    layout = member.layout
    assert member.guidance.primary
    member.announce(Phase.CLONING, f"copying {member.guidance.primary.address} with pg_basebackup", 0)
    await finish_in_thread(lambda: data_directory.clear_staging(layout))
    source, report = await _join(member, join)
    argv: list[str | Path] = [member.programs / "pg_basebackup", "--pgdata", layout.staging, "--no-password"]
    argv += ["--dbname", member.config.conninfo(source.endpoints, _COPY_NAME), "--checkpoint=fast", "--progress"]
    argv += ["--wal-method=stream", "--slot", slot_name(member.settings.name), "--no-manifest"]
    finished = await member.children.run(
        argv,
        timeout=None,
        silence=_SILENCE_SECONDS,
        env=_PLAIN_MESSAGES,
        touches_data=True,
        on_line=lambda line: _show_progress(member, line),
    )
    finished.check()
    control = read_control_file(layout.staging)
    if not control or control.system_id != report.system_id:
        raise Trouble(f"{source.endpoints[0]} is not the PostgreSQL of {source.address}; check its PGPOD_PG_ADDRESS")
    data_directory.mark_as_standby(layout, layout.staging)
    member.intend(member.intent.but(system_id=report.system_id, lineage=report.lineage, led_timeline=0))
    member.has_caught_up = False
    await finish_in_thread(lambda: data_directory.move_in(layout))


async def rewind(member: Member, join: Join) -> None:
    member.announce(Phase.REWINDING, "saving the WAL that the primary does not have")
    source, report = await _join(member, join)
    place = member.sight.place
    if not place or (fork := fork_passed(place.history, place.replayed, report)) is None:
        return
    await member.archive.secure_backlog(copy=True)
    saved = await finish_in_thread(partial(_save_diverged_wal, member, place.history, fork))
    log.warning("rewinding to %s; the WAL past that point is saved in %s", format_lsn(fork), saved)
    member.announce(Phase.REWINDING, f"running pg_rewind against {source.address}; discarded WAL is in {saved}", 0)
    member.has_caught_up = False
    await _run_pg_rewind(member, source)
    if member.beyond_repair:
        return
    data_directory.mark_as_standby(member.layout, member.layout.pgdata)
    member.intend(member.intent.but(is_rewinding=False, lineage=report.lineage, led_timeline=0))
    member.sight.forget_data()
    place = member.sight.place
    if not place or fork_passed(place.history, place.replayed, report):
        member.beyond_repair = "pg_rewind left it past the fork"


async def _run_pg_rewind(member: Member, source: Source) -> None:
    pgdata = member.layout.pgdata
    pgdata.chmod(0o700)
    argv: list[str | Path] = [member.programs / "pg_rewind", "--target-pgdata", pgdata, "--progress"]
    # Its own crash recovery could recycle WAL that it then needs, or that is not archived yet.
    argv += ["--no-ensure-shutdown"]
    if command := member.archive.parameters().get("restore_command"):
        # It looks for the command in the data directory's files, and then replaces those with the primary's.
        with (pgdata / "postgresql.auto.conf").open("a") as auto_conf:
            auto_conf.write(assignments({"restore_command": command}))
        argv.append("--restore-target-wal")
    has_written = False

    def on_line(line: str) -> None:
        nonlocal has_written
        has_written |= _REWIND_BEGINS_TO_WRITE in line
        _show_progress(member, line)

    async with (
        open_primary(member.config.conninfo(source.endpoints, _COPY_NAME), [USUAL_DATABASE]) as primary,
        RewindRelay(primary, member.layout) as relay,
    ):
        argv += ["--source-server", relay.conninfo]
        member.intend(member.intent.but(is_rewinding=True))
        finished = await member.children.run(
            argv, timeout=None, silence=_SILENCE_SECONDS, env=_PLAIN_MESSAGES, touches_data=True, on_line=on_line
        )
    if finished.code == 1 and not has_written:
        member.intend(member.intent.but(is_rewinding=False))
        if not relay.primary_failure and (cause := lasting_rewind_failure(finished.output)):
            member.beyond_repair = f"it cannot be rewound ({cause})"
            return
    if finished.code and relay.primary_failure:
        raise Trouble(f"pg_rewind could not read from {source.address}: {relay.primary_failure}")
    finished.check()


def lasting_rewind_failure(output: str) -> str | None:
    """pg_rewind's last error, unless another try may get past it."""
    cause = re.split(r"pg_rewind: (?:error|fatal): ", output)[-1].strip()
    return None if any(words in cause for words in _PASSING_REWIND_FAILURES) else " ".join(cause.split())


def _save_diverged_wal(member: Member, own: History, fork: int) -> Path:
    layout, size = member.layout, member.sight.segment_size
    target = layout.set_aside / f"wal-{own.timeline}-{format_lsn(fork).replace('/', '_')}"
    if not target.exists():
        draft = target.with_name(f".{target.name}")
        layout.account.make_directory(layout.set_aside)
        layout.account.make_directory(draft)
        names = [
            name
            for name, (_, number) in wal_directory.segments(layout.wal, size).items()
            if number >= fork // size and wal_directory.holds_wal(layout.wal / name, number * size)
        ]
        for name in names + [history_name(timeline) for timeline in wal_directory.history_timelines(layout.wal)]:
            copy_durably(layout.wal / name, draft / name)
        layout.account.own_tree(draft)
        rename_durably(draft, target)
    return target


async def set_aside(member: Member) -> None:
    layout, intent = member.layout, member.intent
    why = "reinit was asked for" if intent.reinit else member.beyond_repair or "a rewind was cut short"
    if intent.reinit != "discard" and data_directory.entries(layout.pgdata):
        await _check_room(member, why)
    member.announce(Phase.CLONING, f"setting the data aside to clone again, since {why}")
    await member.archive.secure_backlog(copy=True)
    await finish_in_thread(lambda: data_directory.move_out(layout))
    if intent.reinit == "discard":
        await finish_in_thread(lambda: data_directory.discard_set_aside(layout))
    elif copies := data_directory.set_aside_copies(layout):
        log.warning("the old data is in %s; delete it when it is no longer needed", copies[-1])
    member.sight.forget_data()
    system_id = None if intent.reinit else intent.system_id
    member.intend(member.intent.but(reinit=None, is_rewinding=False, led_timeline=0, lineage={}, system_id=system_id))
    member.beyond_repair = None


async def _check_room(member: Member, why: str) -> None:
    layout = member.layout
    advice = "or run `pgpod reinit --discard` to delete the old data"
    if (copies := data_directory.set_aside_copies(layout)) and not member.intent.reinit:
        raise Trouble(f"the data must be cloned again, since {why}, but {copies[0]} is still there; move it, {advice}")
    needed = await finish_in_thread(lambda: tree_bytes(layout.pgdata) - tree_bytes(layout.wal))
    needed = max(needed, member.primary_report.data_bytes if member.primary_report else 0)
    needed += 4 * member.sight.segment_size
    if (free := free_bytes(layout.state)) < needed:
        raise Trouble(
            f"the data must be cloned again, since {why}, but that needs {format_size(needed)} beside the old "
            f"and {format_size(free)} are free; grow the volume, {advice}"
        )
