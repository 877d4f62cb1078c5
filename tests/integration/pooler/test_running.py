"""A pooler before a lone member: logins, settings, TLS and supervision."""

import json
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg
import pytest

from agent.wire.pooler import pooler_token
from tests.harness.certs import Authority
from tests.harness.member import PASSWORD, TOKEN
from tests.harness.pooler import FOR_POOLERS, POOLER_PASSWORD, Pooler
from tests.harness.ports import free_port
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import PATIENCE, throughout, until

LOOKUP = "select * from pgpod_pooler_lookup(%s)"
AS_POOLER = {"user": "pgpod_pooler", "password": POOLER_PASSWORD}


@pytest.mark.core
def test_ordinary_roles_log_in_to_every_database_and_the_password_opens_nothing_else(cluster):
    member = cluster.lone(**FOR_POOLERS)
    pooler = Pooler(cluster, member.address).start().wait_ready()
    assert pooler.value("select current_user") == "app"

    odd = 'it\'s "odd"; ü'
    member.sql('create database "it\'s ""odd""; ü" template template0')
    member.sql('revoke connect on database "it\'s ""odd""; ü" from public')
    member.sql('grant connect on database "it\'s ""odd""; ü" to app')
    until(lambda: pooler.value("select current_database()", dbname=odd) == odd, "the new database has the lookup")

    member.sql("create role deputy login password 'x' in role postgres")
    member.sql("create role expired login password 'x' valid until '2001-01-01'")
    for user, password in (
        ("postgres", PASSWORD),
        ("deputy", "x"),
        ("expired", "x"),
        ("app", "wrong"),
        ("nobody", "x"),
    ):
        for database in ("app", "pgbouncer"):
            with pytest.raises(psycopg.OperationalError):
                pooler.connect(user=user, password=password, dbname=database)
    for name in ("postgres", "deputy", "pgpod_monitor", "pgpod_pooler"):
        assert member.sql(LOOKUP, [name], **AS_POOLER) == []
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        pooler.sql(LOOKUP, ["app"])
    for token in (pooler_token(POOLER_PASSWORD), POOLER_PASSWORD.encode()):
        token = token if isinstance(token, str) else token.decode("latin-1")
        assert [member.post(path, token=token).status for path in ("/pg/fence", "/peer/v1/news")] == [401, 401]
    assert member.post("/pooler/v1/watch", {"id": "1", "name": "x"}, token=TOKEN).status == 401

    dump = [postgres_bindir() / "pg_dump", "-h", "127.0.0.1", "-p", str(member.pgport), "-U", "postgres", "app"]
    assert "pgpod" not in subprocess.check_output(dump, env={"PGPASSWORD": PASSWORD}, text=True, timeout=PATIENCE)
    assert pooler.metric('pgpod_pooler_transactions_total{database="app"}') > 0
    assert pooler.metric("pgpod_pooler_restarts_total") == 0 and member.status()["warnings"] == []
    assert "pässword" not in pooler.logs() + member.logs()


@pytest.mark.slow
def test_without_the_password_a_member_refuses_the_role_and_the_pooler_says_why(cluster):
    member = cluster.lone(**FOR_POOLERS)
    wrong = Pooler(cluster, member.address, PGPOD_POOLER_PASSWORD="a-wrong-password").start()
    until(lambda: "has another PGPOD_POOLER_PASSWORD" in wrong.get("/readyz").body["reason"], "it says why")
    until(lambda: "has another PGPOD_POOLER_PASSWORD" in wrong.logs(), "its log does too")
    until(lambda: member.connect(**AS_POOLER), "the role can log in")

    member.stop()
    member.env["PGPOD_POOLER_PASSWORD"] = None
    member.start().wait_ready()
    with pytest.raises(psycopg.OperationalError, match="rejects"):
        member.connect(**AS_POOLER)
    until(lambda: "clients cannot be looked up on a" in wrong.get("/readyz").body["reason"], "it says why")


@pytest.mark.slow
def test_edits_and_a_new_password_apply_live_and_a_bad_edit_changes_nothing(cluster):
    secret, file = cluster.root / "secret", cluster.root / "pooler.yaml"
    secret.write_text("the-first-password")
    file.write_text("pgbouncer: {application_name_add_host: 1}")
    by_file = {"PGPOD_POOLER_PASSWORD": None, "PGPOD_POOLER_PASSWORD_FILE": secret}
    member = cluster.lone(**(FOR_POOLERS | by_file))
    pooler = Pooler(cluster, member.address, PGPOD_CONFIG=file, **by_file).start().wait_ready()
    kept = pooler.connect()

    def adds_host():
        return "127.0.0.1" in pooler.value("show application_name", application_name="x")

    assert adds_host()
    file.write_text("pgbouncer: {application_name_add_host: 0, default_pool_size: many}")
    until(lambda: pooler.metric("pgpod_pooler_settings_valid") == 0, "the edit is refused")
    assert adds_host() and "default_pool_size" in pooler.logs()

    secret.write_text("the-second-password")
    until(lambda: member.connect(user="pgpod_pooler", password="the-second-password"), "the member has it")
    member.post("/pg/restart").ok()
    until(adds_host, "the pooler has it, beside the bad edit")

    file.write_text("pgbouncer: {}")
    until(lambda: not adds_host(), "the setting is back at its default")
    assert pooler.metric("pgpod_pooler_settings_valid") == 1 and kept.execute("select 1").fetchone() == (1,)


@pytest.mark.slow
def test_tls_to_clients_and_to_members_with_a_certificate_that_is_replaced(cluster):
    authority = Authority(cluster.root / "certificates")
    member = cluster.lone(**FOR_POOLERS, **authority.issue("member").env)
    (file := cluster.root / "pooler.yaml").write_text("pgbouncer: {client_tls_sslmode: require}")
    own = authority.issue("pooler", "127.0.0.1")
    pooler = Pooler(cluster, member.address, PGPOD_CONFIG=file, **own.env).start().wait_ready()
    verified = {"sslmode": "verify-full", "sslrootcert": own.ca}
    kept = pooler.connect(**verified)

    assert kept.execute("select ssl from pg_stat_ssl where pid = pg_backend_pid()").fetchone() == (True,)
    by_name = verified | {"host": "pooler.example", "hostaddr": "127.0.0.1"}
    for refused in ({"sslmode": "disable"}, by_name):
        with pytest.raises(psycopg.OperationalError):
            pooler.connect(**refused)
    authority.issue("pooler", "127.0.0.1", "pooler.example")
    until(lambda: pooler.connect(**by_name), "the new certificate is in use")
    member.post("/pg/restart").ok()
    assert kept.execute("select 1").fetchone() == (1,)


@pytest.mark.slow
def test_it_calls_nobody_before_its_sidecar_and_replaces_a_pgbouncer_that_dies_or_hangs(cluster):
    is_ready = threading.Event()

    class Sidecar(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200 if is_ready.is_set() else 503)
            self.end_headers()

    sidecar = HTTPServer(("127.0.0.1", free_port()), Sidecar)
    threading.Thread(target=sidecar.serve_forever, daemon=True).start()
    cluster.cleanups.callback(sidecar.shutdown)
    member = cluster.lone(**FOR_POOLERS)
    pooler = Pooler(cluster, member.address, PGPOD_PROXY=f"http://127.0.0.1:{sidecar.server_port}/ready").start()
    until(lambda: "waiting for" in pooler.get("/readyz").body["reason"], "it waits for the sidecar")
    throughout(lambda: "/pooler/" not in member.get("/metrics").body, "it makes no call", 1)
    assert pooler.get("/healthz").status == 200
    is_ready.set()
    pooler.wait_ready()

    for restarts, number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
        pooler.signal_postgres(number)
        until(lambda n=restarts: pooler.metric("pgpod_pooler_restarts_total") == n, "it is started again")
        assert pooler.wait_ready().value("select 1") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"pgbouncer": {"no_such_thing": "1"}}, 2, "has no setting no_such_thing; remove it"),
        ({"pgbouncer": {"default_pool_sise": "1"}}, 2, "did you mean default_pool_size?"),
        ({"pgbouncer": {"pool_mode": "sometimes"}}, 2, "pool_mode; correct"),
        ({}, 1, "Address already in use"),
    ],
)
def test_a_start_that_cannot_work_says_why(cluster, settings, code, words):
    (file := cluster.root / "pooler.yaml").write_text(json.dumps(settings))
    pooler = Pooler(cluster, f"127.0.0.1:{free_port()}", PGPOD_CONFIG=file)
    with socket.create_server(("127.0.0.1", pooler.pgport)):
        assert pooler.start().process.wait(PATIENCE) == code
    assert words in pooler.records()[-1]["message"]
