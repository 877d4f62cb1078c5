"""A real `pgpod pooler` with a real PgBouncer, and clients that keep writing through it."""

import os
import shutil
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from tests.harness.member import Member
from tests.harness.tools import program
from tests.harness.waiting import PATIENCE, until

POOLER_PASSWORD = 'the "pooler\'s" pässword; #1'
APP_PASSWORD = "the-applications-password"
FOR_POOLERS = {"PGPOD_POOLER_PASSWORD": POOLER_PASSWORD, "PGPOD_APP_USER": "app", "PGPOD_APP_PASSWORD": APP_PASSWORD}
"""What members need."""


class Pooler(Member):
    """It is no part of `cluster.members`, and has neither the token nor the superuser's password."""

    def __init__(self, cluster, peers, name="pooler", **env):
        own = dict.fromkeys(("PGDATA", "PGPOD_TOKEN", "POSTGRES_PASSWORD")) | {
            "PGPOD_PEERS": peers,
            "PGPOD_POOLER_PASSWORD": POOLER_PASSWORD,
            "PATH": f"{program('pgbouncer').parent}{os.pathsep}{os.environ['PATH']}",
        }
        super().__init__(cluster.root, name, **(own | env))
        cluster.cleanups.callback(self._close)

    def start(self):
        return super().start("pooler")

    def wait_ready(self, timeout=PATIENCE):
        def is_ready():
            assert self.is_running, self.tail()
            return self.get("/readyz").status == 200

        until(is_ready, lambda: f"{self.name} is ready: {self.get('/readyz').body}\n{self.tail()}", timeout)
        return self

    def postgres_pids(self):
        """PgBouncer's, so that what freezes or kills a member's server does the same here."""
        with suppress(OSError, IndexError):
            if self.is_running:
                return [int(pid) for pid in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()]
        return []

    def kill(self):
        """As when its pod is lost, which takes the pooler's directory with it."""
        arguments = [Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in self.postgres_pids()]
        super().kill()
        for directory in (Path(word).parent for words in arguments for word in words if word.endswith(".ini")):
            shutil.rmtree(directory, ignore_errors=True)

    def _close(self):
        print(f"--- {self.name} ---\n{self.tail()}")
        if self.is_running:
            self.send_signal(signal.SIGCONT)
        self.kill()
        assert "Traceback" not in self.logs()

    def connect(self, **options):
        as_app = {"user": "app", "password": APP_PASSWORD, "dbname": "app", "options": None, "prepare_threshold": None}
        return super().connect(**(as_app | options))

    def metric(self, series):
        """The value of the series that is spelt so, or None."""
        lines = (line.rpartition(" ") for line in self.get("/metrics").body.splitlines())
        return next((float(value) for name, _, value in lines if name == series), None)


class Writers:
    """Clients that commit two statements at a time, with pauses. Every other one connects anew each time."""

    def __init__(self, pooler, count=4):
        self.committed = [0] * count
        self.errors = []
        self._pooler = pooler
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._write, args=(n,), daemon=True) for n in range(count)]

    def _write(self, number):
        try:
            while not self._stop.is_set():
                with self._pooler.connect(connect_timeout=PATIENCE) as connection:
                    self._commit(connection, number)
                    while number % 2 == 0 and not self._stop.is_set():
                        self._commit(connection, number)
        except psycopg.Error as error:
            self.errors.append(error)

    def _commit(self, connection, number):
        with connection.transaction():
            connection.execute("insert into writes values (%s)", [number])
            time.sleep(0.01)
            connection.execute("select 1")
        self.committed[number] += 1
        time.sleep(0.02 * (number + 1))

    def wait_for_progress(self):
        before = list(self.committed)
        until(lambda: self.errors or all(map(int.__lt__, before, self.committed)), "every client commits again")
        assert not self.errors

    @contextmanager
    def running(self):
        self._pooler.sql("create table if not exists writes (client int)")
        for thread in self._threads:
            thread.start()
        try:
            self.wait_for_progress()
            yield self
            self.wait_for_progress()
        finally:
            self._stop.set()
            for thread in self._threads:
                thread.join(10)
        assert not self.errors
