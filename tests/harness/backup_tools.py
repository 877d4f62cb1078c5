"""pgBackRest and barman-cloud, set up as the manual says."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

from agent.system.account import Account
from tests.harness.tools import lacking, program


def as_postgres(member, command):
    """Runs a shell command as in the member's pod."""
    account = Account.for_data(member.pgdata)
    user = {"user": account.uid, "group": account.gid, "extra_groups": []} if account.is_other_user else {}
    env = member.environment | {"HOME": str(member.directory), "PYTHONPATH": ""}
    finished = subprocess.run(
        command, shell=True, env=env, cwd="/", capture_output=True, text=True, timeout=120, **user
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def use_pgbackrest(root, members):
    account, home = Account.for_data(root), root / "pgbackrest"
    for directory in (home, home / "repo"):
        account.make_directory(directory)
    for member in members:
        config = member.directory / "pgbackrest.conf"
        config.write_text(
            f"[global]\nrepo1-path={home}/repo\nlock-path={home}/lock-{member.name}\nspool-path={home}/spool\n"
            "log-level-file=off\nstart-fast=y\ncompress-type=lz4\n"
            f"[main]\npg1-path={member.pgdata}\npg1-port={member.pgport}\npg1-socket-path={home}\n"
        )
        member.env |= {
            "PGBACKREST_CONFIG": config,
            "PGPOD_SOCKET_DIR": home,
            "PGPOD_ARCHIVE_COMMAND": f"{program('pgbackrest')} --stanza=main archive-push %p",
            "PGPOD_RESTORE_COMMAND": f"{program('pgbackrest')} --stanza=main archive-get %f %p",
        }
    return home / "repo"


def restore_with_pgbackrest(member, options=""):
    """Names the newest backup, which pgBackRest would not choose for a target within a second of its end."""
    newest = json.loads(as_postgres(member, "pgbackrest --stanza=main info --output=json"))[0]["backup"][-1]["label"]
    as_postgres(member, f"pgbackrest --stanza=main restore --delta --set={newest} {options}")


def barman_cloud(directory, tool):
    """A command that PostgreSQL's user can run, though root's Python and checkout may be closed to it."""
    account, packages = Account.for_data(directory), Path(sysconfig.get_path("purelib"))
    pythons = (Path(sys.executable), Path(f"/usr/bin/python3.{sys.version_info.minor}"))
    python = next(
        (path.resolve() for path in pythons if path.exists() and not account.first_inaccessible_directory(path)), None
    )
    if not python:
        lacking(f"barman-cloud needs a Python 3.{sys.version_info.minor} that PostgreSQL's user can run")
    if account.first_inaccessible_directory(packages / "barman"):
        wanted = ("barman", "boto", "dateutil", "jmespath", "psycopg2", "s3transfer", "six", "urllib3")
        (directory / "packages").mkdir(exist_ok=True)
        copies = [path for path in packages.iterdir() if path.name.startswith(wanted)]
        subprocess.run(["cp", "-rn", *copies, directory / "packages"], check=True)
        packages = directory / "packages"
    return f"PYTHONPATH={packages} {python} -m barman.clients.cloud_{tool}"
