"""The role checks steer a real HAProxy, with the manual's configuration, in which only the addresses change."""

import re
import threading
from contextlib import contextmanager, suppress

import psycopg
import pytest

from tests.harness.daemon import Daemon
from tests.harness.manual import DOCS
from tests.harness.outside import request
from tests.harness.ports import free_port
from tests.harness.tools import program


def port_reached(member, port):
    try:
        return member.value("SELECT inet_server_port()", port=port)
    except psycopg.OperationalError:
        return None


@contextmanager
def writing(member, port):
    """Two clients connect for each write. Gives the errors of those that reached a standby."""
    done, misled = threading.Event(), []

    def write():
        while not done.wait(0.02):
            with suppress(psycopg.OperationalError):
                try:
                    member.sql("SELECT pg_current_xact_id()", port=port)
                except psycopg.errors.ReadOnlySqlTransaction as error:
                    misled.append(str(error))

    threads = [threading.Thread(target=write) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield misled
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.slow
def test_writers_and_readers_follow_a_switchover_and_avoid_a_lagging_replica(cluster, tmp_path):
    first, second = members = cluster.form(2)
    writers, readers = free_port(), free_port()
    config = re.search(r"```haproxy\n(.*?)```", (DOCS / "api.md").read_text(), re.DOTALL)[1]
    config = config.replace("*:5000", f"127.0.0.1:{writers}").replace("*:5001", f"127.0.0.1:{readers}")
    for number, member in enumerate(members):
        own = f"127.0.0.1:{member.pgport} port {member.address.rpartition(':')[2]}"
        config = config.replace(f"db-{number}:5432 port 8000", own)
    (tmp_path / "haproxy.cfg").write_text(config)
    haproxy = Daemon([program("haproxy"), "-db", "-f", tmp_path / "haproxy.cfg"], tmp_path / "log")

    def routes(to_writers, to_readers):
        wanted = [to_writers, to_writers, to_readers, to_readers]
        reached = lambda: [port_reached(first, port) for port in (writers, writers, readers, readers)]  # noqa: E731
        haproxy.wait_until(lambda: reached() == wanted, f"connections reach {wanted}")

    try:
        routes(first.pgport, second.pgport)
        with writing(first, writers) as misled:
            for old, new in ((first, second), (second, first), (first, second)):
                old.post("/cluster/switchover").ok()
                assert cluster.settle() is new
                haproxy.wait_until(lambda n=new: port_reached(first, writers) == n.pgport, "writers reach it")
        assert misled == []
        routes(second.pgport, first.pgport)
        for method in ("GET", "HEAD", "OPTIONS"):
            paths = ("/primary", "/replica", "/read-only")
            assert [request(first.address, method, path)[0] for path in paths] == [503, 200, 200]
            assert [request(second.address, method, path)[0] for path in paths] == [200, 503, 200]

        first.sql("SELECT pg_wal_replay_pause()")
        second.sql("CREATE TABLE t AS SELECT generate_series(1, 400000)")
        routes(second.pgport, None)
        first.sql("SELECT pg_wal_replay_resume()")
        routes(second.pgport, first.pgport)
    finally:
        haproxy.kill()
