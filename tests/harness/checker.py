"""The one-writer checker: a client on every member commits all the time, and notes each acknowledgement."""

import itertools
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from tests.harness.waiting import until

_COMMIT = "insert into ledger values (%s) returning left(pg_walfile_name(pg_current_wal_insert_lsn()), 8)"
_PAUSE_SECONDS = 0.02
_RECONNECT_SECONDS = 0.1


@dataclass(frozen=True)
class Commit:
    id: int
    member: str
    timeline: int
    sent: float
    acknowledged: float


def find_two_writers(commits):
    """Finds a commit sent and acknowledged after a later primary's, or two writers on one timeline."""
    firsts = {}
    for commit in sorted(commits, key=lambda commit: commit.acknowledged):
        first = firsts.setdefault(commit.timeline, commit)
        if first.member != commit.member:
            return first, commit
        for later in firsts.values():
            if later.timeline > commit.timeline and later.acknowledged < commit.sent:
                return later, commit
    return None


class Checker:
    """Its sessions stay open through faults, and it never cancels a commit, which would acknowledge it."""

    def __init__(self, cluster, primary, members=None):
        primary.sql("create table if not exists ledger (id bigint primary key)")
        self.commits = []
        self._ids = itertools.count(time.time_ns())
        self._connections = {}
        self._is_over = threading.Event()
        self._threads = [
            threading.Thread(target=self._write, args=[member], daemon=True) for member in members or cluster.members
        ]
        for thread in self._threads:
            thread.start()
        cluster.cleanups.callback(self.stop)
        self.wait_for_commit(primary)

    def _write(self, member):
        while not self._is_over.wait(_RECONNECT_SECONDS):
            with suppress(psycopg.Error), member.connect(options="", connect_timeout=2) as connection:
                self._connections[member] = connection
                while not self._is_over.wait(_PAUSE_SECONDS):
                    if connection.info.parameter_status("in_hot_standby") == "on":
                        connection.execute("select")
                        continue
                    row, sent = next(self._ids), time.monotonic()
                    timeline = int(connection.execute(_COMMIT, [row]).fetchone()[0], 16)
                    self.commits.append(Commit(row, member.name, timeline, sent, time.monotonic()))

    def wait_for_commit(self, member=None):
        """Waits for a commit that is sent after this call, and returns it."""
        now = time.monotonic()

        def latest():
            fresh = itertools.takewhile(lambda commit: commit.acknowledged > now, reversed(self.commits[-200:]))
            return next((c for c in fresh if c.sent > now and (member is None or c.member == member.name)), None)

        return until(latest, f"a commit is acknowledged by {member or 'any member'}")

    def check_one_writer(self):
        assert not (pair := find_two_writers(list(self.commits))), f"two writers at once: {pair}"

    def lost(self, primary):
        commits = list(self.commits)
        kept = {row for (row,) in primary.sql("select id from ledger")}
        return [commit for commit in commits if commit.id not in kept]

    def verify(self, primary):
        """Asserts one writer at a time, that writes continue, and that no acknowledged commit is lost."""
        self.wait_for_commit(primary)
        self.check_one_writer()
        assert not (lost := self.lost(primary)), f"{len(lost)} acknowledged commits are lost, such as {lost[0]}"

    def stop(self):
        self._is_over.set()
        for connection in list(self._connections.values()):
            with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(10)
