"""What clients do to a cluster. Each function runs in a thread until `is_over` is set, and then undoes its work."""

import os
import subprocess
import threading
from contextlib import ExitStack, suppress

import psycopg

from tests.harness.member import PASSWORD
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import until

APP = {"user": "app", "password": "the-apps-password", "dbname": "app"}
_RETRY_SECONDS = 0.1
_ACCOUNTS = 5000


def pause_replay(replica, is_over):
    with suppress(psycopg.Error), replica.connect(connect_timeout=2) as connection:
        connection.execute("select pg_wal_replay_pause()")
        is_over.wait()
        connection.execute("select pg_wal_replay_resume()")
        return
    # The session was lost, which ends the pause only if the server was lost with it.
    is_over.wait()
    with suppress(psycopg.Error):
        replica.sql("select pg_wal_replay_resume()")


def block_replay_with_a_reader(replica, members, is_over):
    """Replay must wait for the reader's lock, for as long as max_standby_streaming_delay allows."""
    with suppress(psycopg.Error), replica.connect(connect_timeout=2) as reader:
        reader.execute("begin; select from contested")
        for member in members:
            with suppress(psycopg.Error), member.connect(connect_timeout=2) as writer:
                writer.execute("set synchronous_commit = local; set lock_timeout = '1s'")
                writer.execute("truncate contested")
        is_over.wait()


def fill_connection_slots(member, login, is_over):
    """As a pool does, it takes each slot that comes free, also after a restart."""
    with ExitStack() as connections:
        while not is_over.is_set():
            try:
                connections.callback(member.connect(connect_timeout=2, **login).close)
            except psycopg.Error:
                is_over.wait(_RETRY_SECONDS)


class Pgbench:
    """pgbench at a steady rate. It is started again whenever it ends, and libpq finds the member that takes writes."""

    def __init__(self, cluster, primary, members, rate=20):
        self._program = postgres_bindir() / "pgbench"
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")} | {
            "PGHOST": ",".join("127.0.0.1" for _ in members),
            "PGPORT": ",".join(str(member.pgport) for member in members),
            "PGUSER": "postgres",
            "PGPASSWORD": PASSWORD,
            "PGTARGETSESSIONATTRS": "read-write",
            "PGCONNECT_TIMEOUT": "2",
        }
        # Its own data would be 15 MB more to clone and to back up. An account that is missing is not updated.
        argv = [self._program, "--initialize", "--init-steps=tp"]
        subprocess.run(argv, env=self._environment, check=True, capture_output=True, timeout=60)
        primary.sql(
            "insert into pgbench_branches values (1, 0);"
            "insert into pgbench_tellers select generate_series(1, 10), 1, 0;"
            f"insert into pgbench_accounts select generate_series(1, {_ACCOUNTS}), 1, 0"
        )
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[rate], daemon=True)
        self._thread.start()
        cluster.cleanups.callback(self.stop)

    def _run(self, rate):
        argv = [self._program, "--no-vacuum", "--client=2", f"--rate={rate}", "--time=5"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        while not self._is_over.wait(2 * _RETRY_SECONDS):
            with subprocess.Popen(argv, env=self._environment, **quiet) as process:
                while process.poll() is None and not self._is_over.wait(_RETRY_SECONDS):
                    pass
                process.kill()

    def stop(self):
        self._is_over.set()
        self._thread.join()

    @staticmethod
    def wait_for_progress(member):
        count = "select count(*) from pgbench_history"
        [before] = until(lambda: member.sql(count), "pgbench's history is read")
        until(lambda: member.sql(count)[0] > before, "pgbench commits")

    @staticmethod
    def check_balances(member):
        """Each transaction changes four tables, so they agree unless one was applied in part."""
        [(branches, tellers, history, accounts, history_of_accounts)] = member.sql(
            "select (select sum(bbalance) from pgbench_branches), (select sum(tbalance) from pgbench_tellers),"
            "(select coalesce(sum(delta), 0) from pgbench_history), (select sum(abalance) from pgbench_accounts),"
            f"(select coalesce(sum(delta), 0) from pgbench_history where aid <= {_ACCOUNTS})"
        )
        assert branches == tellers == history and accounts == history_of_accounts
