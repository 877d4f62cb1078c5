"""The steps that bring a replica's data into line with the primary: clone, rewind, and set aside."""

import asyncio
import errno
import logging
import os
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from agent.member.copy_watch import GIVE_UP_SECONDS, new_copy_name, source_is_working, watching_source
from agent.member.divergence import fork_passed
from agent.member.guidance import WalSource
from agent.member.room import shortage_for_clone
from agent.member.state import Member, slot_name
from agent.postgres import (
    access,
    data_directory,
    foreign_files,
    linked_files,
    locations,
    own_configuration,
    wal_directory,
)
from agent.postgres.conf_text import assignments
from agent.postgres.control_file import read_control_file
from agent.postgres.layout import Layout
from agent.postgres.primary_connection import PrimaryConnection, open_primary
from agent.postgres.rewind_relay import RewindRelay
from agent.postgres.session import SqlError
from agent.postgres.tablespaces import missing as missing_tablespaces
from agent.postgres.timelines import History, history_name
from agent.system import clock
from agent.system.files import copy_durably, rename_durably, write_atomically
from agent.system.waiting import finish_in_thread
from agent.wire.errors import OperationalError
from agent.wire.join import JoinReply
from agent.wire.lsn import format_lsn
from agent.wire.peer import Report
from agent.wire.status import Phase

log = logging.getLogger(__name__)
T = TypeVar("T")
_PROGRESS = re.compile(r"\s*\d+/\d+ kB \((\d+)%\)")
# For a program that hangs by itself. A source that is gone is noticed sooner; see copy_watch.py.
_SILENCE_SECONDS = 900
_CLONE_HAS_ALL_DATA = "syncing data to disk"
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


Join = Callable[[WalSource], Awaitable[Report]]
"""Has the primary prepare for a clone or a rewind."""


async def _join(member: Member, join: Join) -> tuple[WalSource, JoinReply]:
    source = member.guidance.primary
    assert source
    report = await join(source)
    if not report.is_primary or member.intent.system_id not in (None, report.system_id):
        raise OperationalError(f"{source.address} is no longer this cluster's primary")
    member.config.write_credentials(member.secrets.read("replication_password"), member.certificates.pems)
    return source, JoinReply.model_validate(dict(report))


def _conninfo(member: Member, source: WalSource) -> str:
    return member.config.conninfo(source.endpoints, new_copy_name(), source.ips)


def _fell_silent(source: WalSource) -> str:
    return f"{source.endpoints[0]} sent nothing for {GIVE_UP_SECONDS}s and no longer works on this copy"


async def _record(member: Member, **changes: object) -> None:
    member.intend(member.intent.replace(**changes))
    await member.record_intent()


def _show_progress(member: Member, line: str) -> None:
    if match := _PROGRESS.match(line):
        member.progress = int(match[1]) / 100
    else:
        log.info("%s", line)


async def clone(member: Member, join: Join) -> None:
    layout = member.layout
    assert member.guidance.primary
    member.announce(Phase.CLONING, f"copying {member.guidance.primary.address} with pg_basebackup", 0)
    await finish_in_thread(lambda: data_directory.clear_staging(layout, makes_own_tablespaces=True))
    source, reply = await _join(member, join)
    argv: list[str | Path] = [member.programs / "pg_basebackup", "--pgdata", layout.staging, "--no-password"]
    conninfo = _conninfo(member, source)
    argv += ["--dbname", conninfo, "--checkpoint=fast", "--progress", "--verbose"]
    argv += ["--wal-method=stream", "--slot", slot_name(member.settings.name), "--no-manifest"]
    tablespaces = await _ask_primary(member, source, reply, _tablespace_locations) or []
    argv += await finish_in_thread(lambda: _stage_locations(member, reply, tablespaces))
    await _run_pg_basebackup(member, source, argv, partial(source_is_working, conninfo, reply.database))
    control = await finish_in_thread(lambda: read_control_file(layout.staging))
    if not control or control.system_id != reply.system_id:
        raise OperationalError(
            f"{source.endpoints[0]} is not the PostgreSQL of {source.address}; check its PGPOD_PG_ADDRESS"
        )
    if reply.links is not None:
        await finish_in_thread(lambda: _unlink_later_tablespaces(layout.staging, tablespaces))
    if reply.links != {}:
        mirror = partial(linked_files.mirror_links, layout=layout, clone=layout.staging, links=reply.links)
        await _ask_primary(member, source, reply, mirror)
    await finish_in_thread(lambda: _finish_clone(layout, reply))
    await _record(member, system_id=reply.system_id, lineage=reply.lineage, led_timeline=0)
    member.has_caught_up, member.beyond_repair = False, None
    await finish_in_thread(lambda: data_directory.move_in(layout))


async def _run_pg_basebackup(
    member: Member, source: WalSource, argv: list[str | Path], is_working: Callable[[], Awaitable[bool]]
) -> None:
    heard_at, has_all_data = clock.now(), False

    def on_line(line: str) -> None:
        nonlocal heard_at, has_all_data
        heard_at, has_all_data = clock.now(), has_all_data or _CLONE_HAS_ALL_DATA in line
        _show_progress(member, line)

    def silent_seconds() -> float:
        return 0 if has_all_data else clock.now() - heard_at

    try:
        async with (
            asyncio.timeout(None) as limit,
            watching_source(silent_seconds, is_working, lambda: limit.reschedule(0)),
        ):
            finished = await member.children.run(
                argv, timeout=None, silence=_SILENCE_SECONDS, env=_PLAIN_MESSAGES, touches_data=True, on_line=on_line
            )
    except TimeoutError:
        raise OperationalError(f"the clone starts over, since {_fell_silent(source)}") from None
    finished.check()


async def _ask_primary(
    member: Member, source: WalSource, reply: JoinReply, work: Callable[[PrimaryConnection], T]
) -> T | None:
    """A primary of the first release may not admit the replication role to SQL, and can be cloned all the same."""
    try:
        async with open_primary(_conninfo(member, source), reply.database) as primary:
            return await primary.run(work)
    except SqlError as error:
        if reply.links is not None:
            raise
        log.warning("cloning without a look at the primary's tablespaces and linked files: %s", error)
        return None


def _tablespace_locations(primary: PrimaryConnection) -> list[Path]:
    rows = primary.rows(b"select pg_tablespace_location(oid) from pg_tablespace")
    return [Path(os.fsdecode(location)) for (location,) in rows if location and location.startswith(b"/")]


def _stage_locations(member: Member, reply: JoinReply, tablespaces: list[Path]) -> list[str]:
    """pg_basebackup's options that keep the clone's WAL and tablespaces apart until it is whole."""
    options = []
    if wal := locations.stage_wal(member.layout, reply.system_id):
        options.append(f"--waldir={wal}")
    for location in tablespaces:
        staged = locations.stage_tablespace(member.layout, location, member.programs.major)
        old, new = (str(path).replace("=", r"\=") for path in (location, staged))
        options.append(f"--tablespace-mapping={old}={new}")
    return options


def _unlink_later_tablespaces(clone: Path, staged: list[Path]) -> None:
    """One that was created during the copy came as a bare link, and would pass for lost. Replay creates it."""
    for link, directory in missing_tablespaces(clone).items():
        if not any(directory.is_relative_to(location) for location in staged):
            link.unlink()


def _finish_clone(layout: Layout, reply: JoinReply) -> None:
    if reply.always_has_closing_rule:
        access.inherit_closing_rule(layout, layout.staging)
    data_directory.mark_as_standby(layout, layout.staging)


async def rewind(member: Member, join: Join) -> None:
    member.announce(Phase.REWINDING, "saving the WAL that the primary does not have")
    source, reply = await _join(member, join)
    place = member.observer.position
    if not place or (fork := fork_passed(place.history, place.replayed, reply)) is None:
        return
    await member.archive.secure_backlog(copy=True)
    saved = await finish_in_thread(partial(_save_diverged_wal, member, place.history, fork))
    log.warning("rewinding to %s; the WAL past that point is saved in %s", format_lsn(fork), saved)
    member.announce(Phase.REWINDING, f"running pg_rewind against {source.address}; discarded WAL is in {saved}", 0)
    member.has_caught_up = False
    await _run_pg_rewind(member, source, reply)
    if member.beyond_repair:
        return
    await finish_in_thread(lambda: data_directory.mark_as_standby(member.layout, member.layout.pgdata))
    await _record(member, is_rewinding=False, lineage=reply.lineage, led_timeline=0)
    member.observer.forget_data()
    place = member.observer.position
    if not place or fork_passed(place.history, place.replayed, reply):
        member.beyond_repair = "pg_rewind left it past the fork"


def _clear_way_for_rewind(layout: Layout) -> dict[str, str]:
    """Returns the links in PGDATA."""
    layout.pgdata.chmod(0o700)
    locations.shelter_from_rewind(layout)
    locations.remove_closed_lost_and_found(layout)
    own_configuration.save(layout)
    foreign_files.make_way_for_rewind(layout)
    return foreign_files.links(layout.pgdata)


def _configure_for_rewind(layout: Layout, links: dict[str, str], restore_command: str | None) -> None:
    linked_files.replace_links_by_files(layout, links)
    if restore_command:
        # It looks for the command in the data directory's files, and then replaces those with the primary's.
        conf, auto_conf = layout.pgdata / "postgresql.conf", layout.pgdata / "postgresql.auto.conf"
        if not conf.exists():
            write_atomically(conf, b"", layout.account)
        with auto_conf.open("a") as file:
            file.write(assignments({"restore_command": restore_command}))
        layout.account.own(auto_conf)


async def _run_pg_rewind(member: Member, source: WalSource, reply: JoinReply) -> None:
    layout, restore_command = member.layout, member.archive.parameters().get("restore_command")
    # Its own crash recovery could recycle WAL that it then needs, or that is not archived yet.
    argv: list[str | Path] = [member.programs / "pg_rewind", "--no-ensure-shutdown", "--progress"]
    argv += ["--target-pgdata", layout.pgdata, *(["--restore-target-wal"] if restore_command else [])]
    has_written = False

    def on_line(line: str) -> None:
        nonlocal has_written
        has_written |= _REWIND_BEGINS_TO_WRITE in line
        _show_progress(member, line)

    def give_up() -> None:
        log.warning("ending the rewind, since %s", _fell_silent(source))
        primary.cut()

    conninfo = _conninfo(member, source)
    async with (
        open_primary(conninfo, reply.database) as primary,
        RewindRelay(primary, layout) as relay,
        watching_source(primary.silent_seconds, partial(source_is_working, conninfo, reply.database), give_up),
    ):
        argv += ["--source-server", relay.conninfo]
        try:
            links = await finish_in_thread(lambda: _clear_way_for_rewind(layout))
            await _record(member, is_rewinding=True)
        except Exception:
            member.intend(member.intent.replace(is_rewinding=False))
            await finish_in_thread(lambda: own_configuration.forget(layout))
            raise
        try:
            await finish_in_thread(lambda: _configure_for_rewind(layout, links, restore_command))
            finished = await member.children.run(
                argv, timeout=None, silence=_SILENCE_SECONDS, env=_PLAIN_MESSAGES, touches_data=True, on_line=on_line
            )
        finally:
            await finish_in_thread(lambda: linked_files.restore_links(layout, links))
            await finish_in_thread(lambda: own_configuration.put_back(layout))
    if finished.code == 1 and not has_written:
        await _record(member, is_rewinding=False)
        if not relay.primary_failure and (cause := lasting_rewind_failure(finished.output)):
            member.beyond_repair = f"it cannot be rewound ({cause})"
            return
    if finished.code and relay.primary_failure:
        raise OperationalError(f"pg_rewind could not read from {source.address}: {relay.primary_failure}")
    finished.check()


def lasting_rewind_failure(output: str) -> str | None:
    """pg_rewind's last error, unless another try may get past it."""
    cause = re.split(r"pg_rewind: (?:error|fatal): ", output)[-1].strip()
    return None if any(words in cause for words in _PASSING_REWIND_FAILURES) else " ".join(cause.split())


def _save_diverged_wal(member: Member, own: History, fork: int) -> Path:
    layout, size = member.layout, member.observer.segment_size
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
    if intent.reinit:
        await finish_in_thread(lambda: own_configuration.forget(layout))
    elif data_directory.entries(layout.pgdata) and not (intent.is_rewinding and own_configuration.is_saved(layout)):
        await finish_in_thread(lambda: own_configuration.save(layout))
    await finish_in_thread(lambda: data_directory.move_out(layout))
    if intent.reinit == "discard":
        await finish_in_thread(lambda: data_directory.discard_set_aside(layout))
    elif places := await finish_in_thread(lambda: data_directory.newest_set_aside(layout)):
        log.warning("the old data is in %s; delete it when it is no longer needed", " and ".join(map(str, places)))
    member.observer.forget_data()
    member.beyond_repair = None
    system_id = None if intent.reinit else intent.system_id
    await _record(member, reinit=None, is_rewinding=False, led_timeline=0, lineage={}, system_id=system_id)


async def _check_room(member: Member, why: str) -> None:
    layout, segment_size = member.layout, member.observer.segment_size
    advice = "or run `pgpod reinit --discard` to delete the old data"
    if (copies := data_directory.set_aside_copies(layout)) and not member.intent.reinit:
        raise OperationalError(
            f"the data must be cloned again, since {why}, but {copies[0]} is still there; move it, {advice}"
        )
    primary_bytes = member.primary_report.data_bytes if member.primary_report else 0
    if shortage := await finish_in_thread(lambda: shortage_for_clone(layout, primary_bytes, segment_size)):
        raise OperationalError(f"the data must be cloned again, since {why}, but {shortage}; grow the volume, {advice}")
