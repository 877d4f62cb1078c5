"""What a pooler's clients see when the primary changes."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.harness import release
from tests.harness.pooler import FOR_POOLERS, Pooler, Writers
from tests.harness.waiting import PATIENCE, throughout, until

SERVER_PORT = "select inet_server_port()"


def steps_of(operation):
    return {step["name"]: step["seconds"] for step in operation["steps"]}


def wait_until_watched(pooler, *members):
    series = [f'pgpod_pooler_member_can_hold{{member="{member.name}"}}' for member in members]
    until(lambda: all(pooler.metric(one) is not None for one in series), "the pooler has reached every member")


@pytest.fixture
def background():
    threads = ThreadPoolExecutor()
    yield threads.submit
    threads.shutdown(wait=False)


def test_clients_notice_no_planned_change_and_none_hangs_after_a_failover(cluster, background):
    a, b = cluster.form(2, PGPOD_HANDOVER="true", PGPOD_POOLER_PAUSE_TIMEOUT="20s", **FOR_POOLERS)
    pooler = Pooler(cluster, a.address).start().wait_ready()
    wait_until_watched(pooler, a, b)

    with Writers(pooler).running() as writers:
        assert "drain poolers" in steps_of(a.post("/cluster/switchover").ok())
        writers.wait_for_progress()
        assert pooler.value(SERVER_PORT) == b.pgport
        assert "drain poolers" in steps_of(b.post("/pg/restart").ok())
        writers.wait_for_progress()
        cluster.settle()
        assert b.stop() == 0
    assert pooler.sql("select count(*), inet_server_port() from writes") == [(sum(writers.committed), a.pgport)]

    b.start()
    cluster.settle()
    idle, in_transaction, running = (pooler.connect() for _ in range(3))
    in_transaction.execute("begin")
    hanging = background(running.execute, "select pg_sleep(600)")
    until(lambda: a.sql("select 1 from pg_stat_activity where wait_event = 'PgSleep'"), "the query runs")
    with a.frozen(agent=True, postgres=True):
        b.post("/pg/promote", {"force": True}).ok()
        assert isinstance(hanging.exception(PATIENCE), psycopg.OperationalError)
        assert idle.execute(SERVER_PORT).fetchone() == (b.pgport,)
        with pytest.raises(psycopg.OperationalError):
            in_transaction.execute("select 1")
        a.kill()
    assert pooler.metric("pgpod_pooler_restarts_total") == 0


@pytest.mark.slow
def test_a_transaction_that_outlasts_the_limit_fails_alone_and_a_dead_pooler_is_waited_for_no_longer(cluster):
    a, b = cluster.form(2, PGPOD_POOLER_PAUSE_TIMEOUT="1s", **FOR_POOLERS)
    pooler, other = (Pooler(cluster, b.address, name).start().wait_ready() for name in ("pooler", "other"))

    with Writers(pooler).running() as writers:
        slow = pooler.connect()
        slow.execute("begin; insert into writes values (-1)")
        assert 1 <= steps_of(a.post("/cluster/switchover").ok())["drain poolers"] < 3
        with pytest.raises(psycopg.OperationalError):
            slow.execute("commit")
        writers.wait_for_progress()
        cluster.settle()
        other.kill()
        assert steps_of(b.post("/cluster/switchover").ok())["drain poolers"] < 3
    assert pooler.value("select count(*) from writes") == sum(writers.committed)
    assert "for the pooler pooler;" in a.logs() and "for the pooler other;" in b.logs()


@pytest.mark.slow
def test_held_clients_go_on_when_the_primary_dies_in_the_middle_of_the_hold(cluster, background):
    a, b = cluster.form(2, PGPOD_POOLER_PAUSE_TIMEOUT="50s", **FOR_POOLERS)
    pooler = Pooler(cluster, a.address).start().wait_ready()
    slow, held = pooler.connect(), pooler.connect()
    slow.execute("begin")
    background(a.post, "/cluster/switchover")
    until(lambda: pooler.metric("pgpod_pooler_paused") == 1, "the pooler holds its clients")
    waiting = background(lambda: held.execute(SERVER_PORT).fetchone())
    throughout(lambda: not waiting.done() and pooler.get("/readyz").status == 200, "it holds, and is ready", 0.5)

    with a.frozen(agent=True, postgres=True):
        b.post("/pg/promote", {"force": True}).ok()
        assert waiting.result(PATIENCE) == (b.pgport,)
        a.kill()


@pytest.mark.slow
def test_a_silent_agent_stops_no_client_and_a_hold_that_it_abandons_ends(cluster, background):
    member = cluster.lone(PGPOD_POOLER_PAUSE_TIMEOUT="50s", **FOR_POOLERS)
    pooler = Pooler(cluster, member.address).start().wait_ready()
    with member.frozen(agent=True):
        until(lambda: pooler.metric('pgpod_pooler_member_can_hold{member="a"}') is None, "the pooler misses it")
        throughout(lambda: pooler.value("select 1") and pooler.get("/readyz").status == 200, "clients go on", 1)
    wait_until_watched(pooler, member)

    slow, held = pooler.connect(), pooler.connect()
    slow.execute("begin")
    background(member.post, "/pg/restart")
    until(lambda: pooler.metric("pgpod_pooler_paused") == 1, "the pooler holds its clients")
    with member.frozen(agent=True):
        assert held.execute("select 1").fetchone() == (1,)
        slow.execute("commit")
        member.kill()


@pytest.mark.slow
def test_clients_wait_while_a_lone_member_is_replaced_or_fenced(cluster):
    member = cluster.lone(**FOR_POOLERS)
    pooler = Pooler(cluster, member.address).start().wait_ready()
    with Writers(pooler).running():
        assert member.stop() == 0
        member.start().wait_ready()

    member.post("/pg/fence").ok()
    until(lambda: "no primary is known" in (pooler.get("/readyz").body["reason"] or ""), "the pooler turns unready")
    member.post("/pg/unfence").ok()
    assert pooler.wait_ready().value("select 1") == 1


@pytest.mark.slow
def test_a_crash_of_the_primary_disconnects_no_idle_client(cluster, background):
    a, b = cluster.form(2, **FOR_POOLERS)
    pooler = Pooler(cluster, a.address).start().wait_ready()
    wait_until_watched(pooler, a, b)
    idle = pooler.connect()
    a.kill()
    until(lambda: pooler.metric("pgpod_pooler_paused") == 1, "the pooler holds its clients")
    waiting = background(lambda: idle.execute(SERVER_PORT).fetchone())
    b.post("/pg/promote", {"force": True}).ok()
    assert waiting.result(PATIENCE) == (b.pgport,)


@pytest.mark.slow
def test_it_follows_a_member_of_the_first_release_and_names_it(cluster):
    new, old = cluster.plan(2, **FOR_POOLERS)
    old.env |= {"PYTHONPATH": release.extract(cluster.root / "release"), "PGPOD_POOLER_PASSWORD": None}
    cluster.launch([new, old])
    pooler = Pooler(cluster, old.address).start().wait_ready()
    assert pooler.metric('pgpod_pooler_member_can_hold{member="b"}') == 0
    assert "clients will notice a planned stop of b" in pooler.logs()

    with Writers(pooler).running():
        new.post("/cluster/switchover").ok()
    assert pooler.value(SERVER_PORT) == old.pgport
    cluster.settle()
    old.post("/cluster/switchover").ok()
    until(lambda: pooler.value(SERVER_PORT) == new.pgport, "clients reach the new primary")


@pytest.mark.slow
def test_on_sigterm_open_transactions_finish_and_no_later_change_waits(cluster):
    member = cluster.lone(**FOR_POOLERS)
    pooler = Pooler(cluster, member.address).start().wait_ready()
    idle, open_one = pooler.connect(), pooler.connect()
    open_one.execute("begin; create table last_words ()")

    pooler.send_signal(signal.SIGTERM)
    until(lambda: pooler.metric("pgpod_pooler_paused") == 1, "it drains")
    assert pooler.get("/readyz").status == 503
    for attempt in (pooler.connect, lambda: idle.execute("select 1")):
        with pytest.raises(psycopg.OperationalError):
            attempt()
    open_one.execute("commit")

    assert pooler.process.wait(PATIENCE) == 0
    assert member.value("select count(*) from last_words", dbname="app") == 0
    assert "drain poolers" not in steps_of(member.post("/pg/restart").ok())

    pooler.env["PGPOD_STOP_TIMEOUT"] = "1s"
    endless = pooler.start().wait_ready().connect()
    endless.execute("begin")
    began = time.monotonic()
    assert pooler.stop() == 0
    assert time.monotonic() - began >= 1 and "are cut off" in pooler.logs()


@pytest.mark.slow
def test_in_session_pooling_an_idle_session_on_a_lost_node_is_ended_alone(cluster):
    a, b = cluster.form(2, **FOR_POOLERS)
    (file := cluster.root / "pooler.yaml").write_text("pgbouncer: {pool_mode: session}")
    pooler = Pooler(cluster, a.address, PGPOD_CONFIG=file).start().wait_ready()
    wait_until_watched(pooler, a, b)
    session, unused = pooler.connect(), pooler.connect()
    session.execute("select 1")
    with a.frozen(agent=True, postgres=True):
        b.post("/pg/promote", {"force": True}).ok()
        until(
            lambda: pooler.metric('pgpod_pooler_primary{member="b"}') and not pooler.metric("pgpod_pooler_paused"),
            "it moves",
        )
        assert unused.execute(SERVER_PORT).fetchone() == (b.pgport,)
        with pytest.raises(psycopg.OperationalError):
            session.execute("select 1")
        a.kill()
    assert pooler.metric("pgpod_pooler_restarts_total") == 0
