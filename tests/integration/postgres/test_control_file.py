"""The agent reads pg_control itself. pg_controldata says what it should find."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from agent.postgres.control_file import ClusterState, read_control_file
from agent.system.account import Account
from agent.wire.lsn import parse_lsn
from tests.harness.tools import postgres_bindir

pytestmark = pytest.mark.core
LIMITS = {
    "max_connections": 31,
    "max_worker_processes": 5,
    "max_wal_senders": 7,
    "max_prepared_transactions": 3,
    "max_locks_per_transaction": 71,
}


@pytest.fixture(scope="module")
def pgdata():
    with tempfile.TemporaryDirectory() as directory:
        pgdata = Path(directory)
        Account.for_data(pgdata).own(pgdata)
        run(pgdata, "initdb", "--no-sync", "--wal-segsize=2", "--username=postgres", "--auth=trust")
        with (pgdata / "postgresql.conf").open("a") as settings:
            settings.writelines(f"{name} = {value}\n" for name, value in LIMITS.items())
            settings.write(f"listen_addresses = ''\nunix_socket_directories = '{pgdata}'\nfsync = off\n")
        yield pgdata


def run(pgdata, program, *arguments):
    account = Account.for_data(pgdata)
    return subprocess.run(
        [postgres_bindir() / program, *arguments],
        env={"PGDATA": str(pgdata), "PGHOST": str(pgdata), "PGUSER": "postgres", "PATH": os.defpath, "LC_ALL": "C"},
        cwd=pgdata,
        user=account.uid if account.is_other_user else None,
        check=True,
        capture_output=True,
        text=True,
        timeout=60,
    ).stdout


def assert_reads_as_pg_controldata(pgdata, state):
    lines = (line.partition(":") for line in run(pgdata, "pg_controldata").splitlines())
    said = {label: value.strip() for label, _, value in lines}
    control = read_control_file(pgdata)
    assert control.state is state
    assert control.state.name.lower().replace("_", " ") == said["Database cluster state"]
    assert control.system_id == said["Database system identifier"]
    assert control.checkpoint == parse_lsn(said["Latest checkpoint location"])
    assert control.redo == parse_lsn(said["Latest checkpoint's REDO location"])
    assert control.checkpoint_timeline == int(said["Latest checkpoint's TimeLineID"])
    assert control.min_recovery_point == parse_lsn(said["Minimum recovery ending location"])
    assert control.min_recovery_timeline == int(said["Min recovery ending loc's timeline"])
    assert control.segment_size == int(said["Bytes per WAL segment"]) == 2 << 20
    assert control.limits == LIMITS
    return control


def test_every_field_in_the_life_of_a_server(pgdata):
    start = ("pg_ctl", "start", "--log", pgdata / "log")
    try:
        run(pgdata, *start)
        run(pgdata, "psql", "-c", "CHECKPOINT", "-c", "CREATE TABLE t AS SELECT 1")
        assert_reads_as_pg_controldata(pgdata, ClusterState.IN_PRODUCTION)
        run(pgdata, "pg_ctl", "stop", "--mode", "immediate")

        (pgdata / "standby.signal").touch()
        run(pgdata, *start)
        run(pgdata, "pg_ctl", "stop")
        assert assert_reads_as_pg_controldata(pgdata, ClusterState.SHUT_DOWN_IN_RECOVERY).min_recovery_point

        run(pgdata, *start)
        run(pgdata, "pg_ctl", "promote")
    finally:
        if (pgdata / "postmaster.pid").exists():
            run(pgdata, "pg_ctl", "stop")
    assert assert_reads_as_pg_controldata(pgdata, ClusterState.SHUT_DOWN).timeline == 2


@pytest.mark.parametrize("content", [None, b"", b"\1" * 100, bytes(8192), b"\xff" * 8192])
def test_a_missing_or_damaged_file_reads_as_none(tmp_path, content):
    (tmp_path / "global").mkdir()
    if content is not None:
        (tmp_path / "global/pg_control").write_bytes(content)
    assert read_control_file(tmp_path) is None
