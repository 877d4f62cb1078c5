"""The step that makes the cluster's first data directory: by initdb, or from an archive."""

import gzip
import logging
import lzma
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from agent.member.state import Member
from agent.postgres import data_directory, locations
from agent.postgres.access import NEW_HBA
from agent.postgres.control_file import ClusterState, read_control_file
from agent.postgres.postmaster import Patience, Postmaster
from agent.postgres.roles import keep_database, keep_password, keep_roles
from agent.postgres.session import Session
from agent.settings.wal_dir import split_initdb_arguments
from agent.system.files import write_atomically
from agent.system.waiting import finish_in_thread, poll
from agent.wire.errors import Trouble
from agent.wire.status import Phase

log = logging.getLogger(__name__)
_INITDB_SECONDS = 600
_SCRIPT_SECONDS = 24 * 3600


async def found(member: Member) -> None:
    layout, settings = member.layout, member.settings
    is_new = not settings.restore_from
    await finish_in_thread(lambda: data_directory.clear_staging(layout, makes_own_tablespaces=is_new))
    if settings.restore_from:
        from agent.archive.restore import restore_into

        def report(reason: str, progress: float | None) -> None:
            member.announce(Phase.RESTORING, reason, progress)

        report("reading the archive", None)
        await restore_into(layout.staging, settings, layout, member.programs, member.children, report)
    else:
        member.announce(Phase.INITIALIZING, "running initdb")
        await _initdb(member)
        await _furnish(member)
    await finish_in_thread(lambda: data_directory.move_in(layout))


async def _initdb(member: Member) -> None:
    layout, settings = member.layout, member.settings
    argv: list[str | Path] = [member.programs / "initdb", "--pgdata", layout.staging, "--no-instructions"]
    argv += [f"--username={settings.postgres_user}", "--auth=trust", "--data-checksums"]
    argv += split_initdb_arguments(settings.postgres_initdb_args)[0]
    if wal := await finish_in_thread(lambda: locations.stage_wal(layout, may_set_aside=False)):
        argv += ["--waldir", wal]
    if not any(os.environ.get(name) for name in ("LC_ALL", "LC_CTYPE", "LANG")):
        # With no locale initdb would choose SQL_ASCII, which checks nothing.
        argv.insert(1, "--encoding=UTF8")
    environment = _passwd_stand_in(member)
    if member.programs.major >= 16:
        # initdb runs a server of its own, which huge pages that the pod may not use would kill.
        argv.insert(1, "--set=huge_pages=off")
    finished = await member.children.run(argv, timeout=_INITDB_SECONDS, env=environment, touches_data=True)
    finished.check()
    hba = layout.staging / "pg_hba.conf"
    await finish_in_thread(lambda: write_atomically(hba, NEW_HBA.encode(), layout.account))


def _passwd_stand_in(member: Member) -> dict[str, str]:
    """initdb fails for a user that has no passwd entry, as in most pods."""
    account, run = member.layout.account, member.layout.run
    if account.passwd_entry:
        return {}
    library = next((path for top in ("/usr/lib", "/usr/lib64") for path in _wrappers(Path(top))), None)
    if not library:
        raise Trouble(f"initdb needs a passwd entry for user {account.uid}; add one, or install libnss-wrapper")
    (run / "passwd").write_text(f"postgres:x:{account.uid}:{account.gid}::/:/bin/false\n")
    (run / "group").write_text(f"postgres:x:{account.gid}:\n")
    for name in ("passwd", "group"):
        account.own(run / name)
    return {"LD_PRELOAD": str(library), "NSS_WRAPPER_PASSWD": f"{run}/passwd", "NSS_WRAPPER_GROUP": f"{run}/group"}


def _wrappers(top: Path) -> list[Path]:
    return [*top.glob("libnss_wrapper.so"), *top.glob("*/libnss_wrapper.so")]


async def _furnish(member: Member) -> None:
    """Roles, databases and init scripts, on a server that no client can reach and that waits for no replica."""
    layout, settings = member.layout, member.settings
    sockets = layout.run / "init"
    server = Postmaster(layout.staging, member.programs, member.children)
    session = Session(sockets, settings.pgport, settings.postgres_user)

    async def has_started() -> bool:
        return server.is_ready or not server.is_alive

    try:
        server.start(member.config.render_private(layout.staging, sockets, member.live.config.parameters))
        await poll(has_started, _INITDB_SECONDS)
        if not server.is_ready:
            raise Trouble(server.describe_end())
        if password := member.secrets.read("postgres_password"):
            await keep_password(session, settings.postgres_user, password)
        await keep_database(session, settings.postgres_db or settings.postgres_user, settings.postgres_user)
        await keep_roles(session, settings, member.secrets)
        for script in sorted(settings.init_dir.glob("[!.]*")):
            await _run_script(member, script, sockets)
        session.close()
        await server.stop(Patience(lambda: _INITDB_SECONDS, for_archiver=_INITDB_SECONDS))
    finally:
        session.close()
        await server.kill(gently=True)
        server.forget()
    control = read_control_file(layout.staging)
    if not control or control.state is not ClusterState.SHUT_DOWN:
        raise Trouble("PostgreSQL did not shut down cleanly after the init scripts; see its log")


async def _run_script(member: Member, script: Path, sockets: Path) -> None:
    layout, settings = member.layout, member.settings
    opener = _opener(script.name)
    if not opener or not script.is_file():
        log.info("ignoring %s, which is no .sql, .sql.gz, .sql.xz, .sql.zst or .sh file", script)
        return
    member.announce(Phase.INITIALIZING, f"running {script}")
    database = settings.postgres_db or settings.postgres_user
    environment = {
        "PATH": f"{member.programs.directory}:{os.environ.get('PATH', os.defpath)}",
        "PGDATA": str(layout.staging),
        "PGHOST": str(sockets),
        "PGPORT": str(settings.pgport),
        "PGUSER": settings.postgres_user,
        "PGDATABASE": database,
        "POSTGRES_USER": settings.postgres_user,
        "POSTGRES_DB": database,
        "POSTGRES_PASSWORD": member.secrets.read("postgres_password") or "",
    }
    copy = layout.state / "init-script"
    try:
        if opener is not open or not _is_readable(member, script):
            await finish_in_thread(lambda: _unpack(opener, script, copy))
            layout.account.own(copy)
        source = copy if copy.exists() else script
        if script.suffix == ".sh":
            is_program = source == script and script.stat().st_mode & 0o001 and script.read_bytes()[:2] == b"#!"
            argv: list[str | Path] = [source] if is_program else ["bash", "-e", source]
        else:
            argv = [member.programs / "psql", "--no-psqlrc", "--no-password", "--set=ON_ERROR_STOP=1", "-f", source]
        finished = await member.children.run(
            argv,
            timeout=_SCRIPT_SECONDS,
            env=environment,
            touches_data=True,
            on_line=lambda line: log.info("%s", line, extra={"fields": {"script": script.name}}),
        )
        finished.check()
    except (Trouble, OSError, EOFError, lzma.LZMAError) as error:
        raise Trouble(f"the init script {script} failed, so the new data was not kept: {error}") from error
    finally:
        copy.unlink(missing_ok=True)


def _opener(name: str) -> Callable[..., Any] | None:
    if name.endswith(".sql.zst"):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return zstd.open
    openers: dict[str, Callable[..., Any]] = {".sql": open, ".sh": open, ".sql.gz": gzip.open, ".sql.xz": lzma.open}
    return next((opener for ending, opener in openers.items() if name.endswith(ending)), None)


def _is_readable(member: Member, script: Path) -> bool:
    account = member.layout.account
    is_public = script.stat().st_mode & 0o004 and not account.first_closed_directory(script)
    return bool(is_public) or not account.is_borrowed


def _unpack(opener: Callable[..., IO[bytes]], script: Path, copy: Path) -> None:
    with opener(script, "rb") as packed, copy.open("wb") as unpacked:
        shutil.copyfileobj(packed, unpacked)
