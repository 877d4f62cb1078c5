"""The agent as a container's first process."""

import os
import signal
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psycopg
import pytest

from agent.postgres.control_file import ClusterState, read_control_file
from tests.harness.member import PASSWORD, TOKEN
from tests.harness.ports import free_port
from tests.harness.tools import need_root, program
from tests.harness.waiting import until


def as_pid_1(member):
    need_root()
    member.wrapper = [program("unshare"), "--pid", "--fork", "--mount-proc", "--kill-child"]
    return member


def children_of(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def test_as_pid_1_it_reaps_orphans_survives_crashes_and_stops_cleanly(cluster):
    a = as_pid_1(cluster.add("a")).start().wait_ready()
    assert a.process_status().partition("NSpid:")[2].split("\n")[0].split()[-1] == "1"
    a.sql("create table kept as select 1 as n")

    a.sql("copy (select) to program 'for n in $(seq 200); do (sleep 0.2 &) ; done >/dev/null; cat >/dev/null'")
    until(lambda: children_of(a.pid) == [str(a.postmaster_pid)], "the orphans are reaped")

    with closing(a.connect()) as busy:
        busy.pgconn.send_query(b"do $$ begin loop end loop; end $$")
        old = a.postgres_pids()
        os.kill(a.postmaster_pid, signal.SIGKILL)
        until(lambda: not set(old) & set(a.postgres_pids()), "the old postmaster's children are gone")
    assert a.wait_ready().value("select n from kept") == 1
    assert "PostgreSQL was killed by signal 9" in a.logs()

    assert a.stop() == 0
    assert read_control_file(a.pgdata).state is ClusterState.SHUT_DOWN


def test_the_log_is_one_json_stream_with_postgres_in_it_and_no_secret(cluster):
    a = cluster.lone(PGPOD_APP_USER="app", PGPOD_APP_PASSWORD="an-app-secret", PGPOD_LOG_LEVEL="debug")
    with pytest.raises(psycopg.Error):
        a.sql("alter role nobody_at_all password 'typed-by-a-user'")
    with pytest.raises(psycopg.Error):
        a.sql("select 'three\nlines\rhere'::int")
    assert a.post("/pg/fence", token="a-wrong-token").status == 401
    environment = Path(f"/proc/{a.postmaster_pid}/environ").read_text()
    assert a.stop(signal.SIGINT) == 0

    records = a.records()
    (error,) = (record for record in records if record.get("sqlstate") == "22P02")
    assert (error["logger"], error["level"], error["statement"]) == (
        "postgres",
        "error",
        "select 'three\nlines\rhere'::int",
    )
    for secret in (PASSWORD, TOKEN, "an-app-secret", "typed-by-a-user", "a-wrong-token"):
        assert secret not in a.logs() + environment


def test_postgres_does_not_outlive_a_killed_agent_and_a_stale_pid_file_is_no_obstacle(cluster):
    a = cluster.lone()
    a.sql("create table kept as select 1 as n")
    pid_file = (a.pgdata / "postmaster.pid").read_text()
    assert a.stop(signal.SIGKILL) == -signal.SIGKILL
    until(lambda: not a.postgres_pids(), "PostgreSQL dies with the agent")

    (a.pgdata / "postmaster.pid").write_text("\n".join([str(os.getpid()), *pid_file.split("\n")[1:]]))
    assert a.start().wait_ready().value("select n from kept") == 1


def test_a_second_agent_is_kept_off_the_data(cluster):
    a = cluster.lone()
    intruder = cluster.add("b", PGDATA=a.pgdata).start()
    assert intruder.process.wait(60) == 1
    assert "another pgpod" in intruder.logs()
    assert a.value("select 1") == 1 and a.status()["phase"] == "running"
    intruder.env["PGDATA"] = intruder.directory / "data"


@pytest.mark.parametrize("phase", ["importing", "waiting_for_proxy", "waiting_for_peers", "initializing"])
def test_a_signal_in_any_early_phase_is_a_clean_stop(cluster, phase):
    a = as_pid_1(cluster.plan(2)[0] if phase == "waiting_for_peers" else cluster.add("a"))
    if phase == "waiting_for_proxy":
        a.env["PGPOD_PROXY"] = f"http://127.0.0.1:{free_port()}/ready"
    a.env["PGPOD_INIT_DIR"] = a.directory
    (a.directory / "slow.sh").write_text("sleep 600")
    a.start()
    if phase == "importing":

        def holds_signals():
            with suppress(IndexError):
                return int(a.process_status().partition("SigBlk:")[2].split()[0], 16)

        until(holds_signals, "the agent has begun")
    else:
        a.wait_for(phase=phase)
        assert (a.get("/healthz").status, a.get("/startupz").status, a.get("/readyz").status) == (200, 200, 503)
    assert a.stop() == 0
    assert not (a.pgdata / "PG_VERSION").exists()


def test_a_server_that_will_not_stop_is_ended_at_the_stop_timeout(cluster):
    a = cluster.lone(PGPOD_STOP_TIMEOUT="2s")
    a.signal_postgres(signal.SIGSTOP)
    a.send_signal(signal.SIGTERM)
    assert a.wait_for(phase="stopping")["reason"]
    assert a.process.wait(15) == 0
    assert not a.postgres_pids()


def test_a_server_that_keeps_crashing_is_retried_with_back_off_while_the_api_says_why(cluster):
    a = cluster.lone()
    own = a.pgdata / "postgresql.conf"
    good = own.read_text()
    own.write_text(good + "shared_preload_libraries = 'not_installed'\n")
    os.kill(a.postmaster_pid, signal.SIGKILL)

    assert "not_installed" in a.wait_for(phase="failed")["reason"]
    assert (a.get("/pg/status").status, a.get("/healthz").status) == (503, 200)

    def deaths():
        return [record["time"] for record in a.records() if record["message"].startswith("PostgreSQL exited with 1")]

    began, before = time.monotonic(), len(deaths())
    until(lambda: len(deaths()) >= before + 3, "three more tries")
    assert time.monotonic() - began > 1
    own.write_text(good)
    a.wait_ready()


@pytest.mark.core
def test_status_answers_within_a_second_while_postgres_is_frozen_or_full(cluster):
    a = cluster.add("a")
    a.arguments = ["postgres", "-c", "max_connections=12"]
    system_id = a.start().wait_ready().status()["systemID"]

    for frozen in ([a.postmaster_pid], a.postgres_pids()):
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        a.wait_for(phase="unresponsive")
        reply = a.get("/pg/status", timeout=1)
        assert (reply.status, reply.body["systemID"], reply.body["timeLineID"]) == (503, system_id, 1)
        assert (a.get("/healthz", timeout=1).status, a.get("/readyz", timeout=1).status) == (200, 503)
        a.signal_postgres(signal.SIGCONT)
        a.wait_ready()

    with ExitStack() as connections:
        with pytest.raises(psycopg.OperationalError, match="too many clients"):
            while True:
                connections.enter_context(a.connect())
        assert a.get("/pg/status", timeout=1).ok()["currentLsn"]
        a.post("/pg/fence").ok()
    assert a.get("/pg/status").ok()["mightBeUnavailable"]
