"""`/metrics` of real members: the figures are true, clean, and gone when they cannot be fresh."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.metrics.catalog import built_in_families
from tests.harness.outside import Scrape, Volume, request
from tests.harness.ports import free_port
from tests.harness.tools import program
from tests.harness.waiting import until

# What a lone member with no archive, TLS, Lease or custom query has nothing to say about.
NOT_FOR_A_LONE_MEMBER = ("replica", "replay", "wal_rece", "slot_", "lease_", "backup", "restor", "certif", "progress")


def scrape_when(member, condition, what):
    return until(lambda: condition(page := Scrape(member)) and page, what)


def assert_is_clean(page):
    checked = subprocess.run([program("promtool"), "check", "metrics"], input=page.text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    assert all(sample.name.startswith("pgpod_") for sample in page.samples)
    series = [(sample.name, *sorted(sample.labels.items())) for sample in page.samples]
    assert len(series) == len(set(series))


@pytest.mark.core
def test_the_figures_follow_what_happens_in_postgresql(cluster):
    second_port = f"127.0.0.1:{free_port()}"
    member = cluster.lone(PGPOD_METRICS_LISTEN=second_port)
    odd_name = 'a "quoted"\\ name\n'
    member.sql('CREATE DATABASE "a ""quoted""\\ name\n"')
    before = scrape_when(member, lambda page: page("collector_success", collector="sizes"), "statistics")

    with (
        ThreadPoolExecutor(1) as pool,
        member.connect() as waiter,
        member.connect() as holder,
    ):
        holder.execute("CREATE TABLE t AS SELECT generate_series(1, 100000)")
        holder.execute("CHECKPOINT")
        holder.execute("BEGIN; LOCK t")
        waiting = pool.submit(waiter.execute, "SELECT FROM t LIMIT 1")
        page = scrape_when(member, lambda page: page("longest_lock_wait_seconds"), "a lock wait")
        holder.execute("ROLLBACK")
        waiting.result()

    assert (page("up"), page("is_primary"), page("phase", phase="running"), page("timeline")) == (1, 1, 1, 1)
    assert (page("lock_waits"), page("connections", state="idle in transaction")) == (1, 1)
    assert page("longest_transaction_seconds") >= page("longest_lock_wait_seconds") - 0.1
    assert page("database_size_bytes", database="postgres") > before("database_size_bytes", database="postgres") + 3e6
    assert page("database_size_bytes", database=odd_name) > 1e6
    assert page("wal_position_bytes") > before("wal_position_bytes") + 3e6
    assert page("database_xid_age", database="postgres") > before("database_xid_age", database="postgres")
    assert 0 < page("volume_free_bytes", volume="wal") < page("volume_size_bytes", volume="wal")
    checkpoints = before("checkpoints_requested_total")
    scrape_when(member, lambda page: page("checkpoints_requested_total") > checkpoints, "the checkpoint")

    assert member.post("/pg/reload").status == 200
    for number in range(3):
        request(member.address, "PATCH", f"/made/up/{number}")
    page = Scrape(member)
    assert page("operations_total", kind="reload", state="succeeded") == 1
    assert page("operation_duration_seconds_count", kind="reload") == 1
    assert page("http_requests_total", code="404") == 3 and "made/up" not in page.text
    assert request(second_port, "GET", "/pg/status")[0] == 404
    assert b"pgpod_up 1" in request(second_port, "GET", "/metrics")[1]
    assert_is_clean(page)
    absent = {family.name.removeprefix("pgpod_") for family in built_in_families() if family.kind != "histogram"}
    absent = {name for name in absent - page.names if not name.startswith(NOT_FOR_A_LONE_MEMBER)}
    assert {
        name for name in absent if not name.startswith(("archive_", "query_", "database_checksum", "source_"))
    } == set()


def test_no_stale_value_poses_as_fresh(cluster):
    member = cluster.lone()
    scrape_when(member, lambda page: page("connections_max"), "statistics")
    from_postgresql = {"connections", "database_size_bytes", "wal_position_bytes", "timeline", "wal_records_total"}

    frozen = [row[0] for row in member.sql("SELECT pid FROM pg_stat_activity WHERE usename = 'pgpod_monitor'")]
    frozen.append(member.postmaster_pid)
    try:
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        slow = Scrape(member)
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    assert (slow("up"), slow("is_primary"), slow.names & from_postgresql) == (0, 0, set())

    os.kill(frozen[-1], signal.SIGKILL)
    scrape_when(member, lambda page: page("postgres_restarts_total") == 1 and page.names > from_postgresql, "a restart")

    assert member.post("/pg/fence").status == 200
    down = Scrape(member)
    assert (down("up"), down("phase", phase="fenced"), down.names & from_postgresql) == (0, 1, set())
    assert down("archive_pending_segments") == 0
    assert_is_clean(down)


@pytest.mark.core
def test_replication_and_the_archive(cluster):
    primary, replica = cluster.form(2, PGPOD_ARCHIVE=str(cluster.root / "archive"), PGPOD_SYNCHRONOUS_REPLICAS="1")
    replica.sql("SELECT pg_wal_replay_pause()")
    primary.sql("CREATE TABLE t AS SELECT generate_series(1, 50000)")
    primary.sql("SELECT pg_switch_wal()")

    behind = scrape_when(replica, lambda page: (page("replication_lag_bytes") or 0) > 1e6, "lag")
    assert (behind("is_primary"), behind("replay_paused"), behind("wal_receiver_active")) == (0, 1, 1)
    assert behind("wal_received_position_bytes") > behind("wal_position_bytes")
    assert behind("collector_success", collector="statistics") == 1
    ahead = scrape_when(primary, lambda page: page("archive_files_total") and page("backups"), "a backup")
    assert ahead("replica_replay_lag_bytes", replica=replica.name) > 1e6
    assert ahead("replica_synchronous", replica=replica.name) == ahead("synchronous_replicas_wanted") == 1
    assert ahead("slot_active") == 1 and ahead("slot_lost") == 0
    assert ahead("archive_state", state="ok") == 1
    assert ahead("backup_last_timestamp_seconds") == pytest.approx(time.time(), abs=240)
    assert_is_clean(ahead)
    assert_is_clean(behind)


def entry(name, query, *columns, **keys):
    metrics = ", ".join(f"{column}: {{usage: {usage}}}" for column, usage in columns or [("n", "GAUGE")])
    others = "".join(f"  {key}: {value}\n" for key, value in keys.items())
    return f"{name}:\n  query: |\n    {query}\n  metrics: [{metrics}]\n{others}"


GOOD = [
    entry(
        "orders",
        "SELECT region, count(*) AS n FROM orders WHERE region LIKE '%' GROUP BY 1; -- all",
        ("region", "LABEL"),
        ("n", "GAUGE"),
    ),
    entry("who", "SELECT current_user AS role, 1 AS n", ("role", "LABEL"), ("n", "COUNTER"), master="true"),
    entry("each", "SELECT current_database() AS db, 1 AS n", ("db", "LABEL"), ("n", "GAUGE"), target_databases="['*']"),
    entry("odd", "SELECT 1 AS n WHERE ';--' <> ''"),
    entry("shown", "SHOW max_connections", ("max_connections", "GAUGE")),
    entry("cached", "SELECT random() AS n", cache_seconds=600),
    entry("unwanted", "SELECT 1 AS n", predicate_query="SELECT false"),
    entry("old", "SELECT gone AS n", runonserver="'<14.0.0'"),
]
BAD = {
    "typo": "SELEKT 1",
    "slow": "SELECT 1 AS n FROM pg_sleep(600)",
    "endless": "SELECT generate_series(1, 1000000000) AS n",
    "huge": "SELECT 1 AS n, repeat('x', 5000000) AS unused; -- one row",
    "writes": "SELECT add_order() AS n",
    "escapes": "SELECT 1 AS n; COMMIT; SET default_transaction_read_only = off; COMMIT; SELECT add_order()",
    "unlocks": "SELECT set_config('transaction_read_only', 'off', false), add_order() AS n",
    "pries": "SELECT count(*) AS n FROM pg_authid",
    "quits": "SELECT pg_terminate_backend(pg_backend_pid()) AS n",
}


@pytest.mark.core
def test_custom_queries_are_confined_and_a_bad_one_spoils_no_other(cluster):
    volume = Volume(cluster.root / "queries", good="".join(GOOD))
    member = cluster.lone(PGPOD_QUERIES=str(volume.directory), PGPOD_APP_USER="app", PGPOD_APP_PASSWORD="app-secret")
    with member.connect(user="app", password="app-secret", dbname="app") as app:
        app.execute("CREATE TABLE orders AS VALUES ('north'), ('north'), ('south')")
        app.execute("ALTER TABLE orders RENAME column1 TO region; GRANT ALL ON orders TO pgpod_monitor")
        app.execute("CREATE FUNCTION add_order() RETURNS int LANGUAGE sql AS 'INSERT INTO orders VALUES (1); SELECT 1'")
        first = Scrape(member)
        clash = entry("lock", "SELECT 9 AS waits", ("waits", "GAUGE"))
        volume.update(bad="".join(entry(name, query) for name, query in BAD.items()) + clash + "shapeless: 1\n")
        page = Scrape(member)
        assert app.execute("SELECT count(*) FROM orders").fetchone() == (3,)

    assert (page("orders_n", region="north"), page("who_n", role="pgpod_monitor")) == (2, 1)
    assert (page("each_n", db="app"), page("each_n", db="postgres"), page("each_n", db="template1")) == (1, 1, None)
    assert page("shown_max_connections") == page("connections_max")
    assert page("odd_n") == 1
    assert page("cached_n") == first("cached_n")
    assert not page.names & {"unwanted_n", "old_n", *(f"{name}_n" for name in BAD)}
    failed = {s.labels["query"] for s in page.samples if s.name == "pgpod_query_success" and not s.value}
    assert failed == {*BAD, "lock", "shapeless"}
    assert (page("up"), page("lock_waits")) == (1, 0)
    assert_is_clean(page)
    until(lambda: "custom query pries: permission denied" in member.logs(), "the cause is logged")
    until(lambda: "custom query huge: its result is over 4 MiB" in member.logs(), "the limit is named")
    left = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'pgpod_monitor' AND datname = 'app'"
    until(lambda: member.sql(left) == [(0,)], "no connection stays in the application's database")

    volume.update(bad="", good="orders: [")
    page = Scrape(member)
    assert (page("orders_n", region="south"), page("query_files_valid")) == (1, 0)
    assert member.post("/pg/fence").status == 200
    assert "cached_n" not in Scrape(member).names
