"""What can be done to a member's volume: it can be copied, replaced by that copy, and made read-only."""

import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.harness.daemon import Daemon
from tests.harness.tools import need_root, program


def can_mount():
    with suppress(pytest.skip.Exception):
        need_root()
        return True
    return False


class Volume:
    """Make it before the member starts. As root, the member then runs in a mount namespace that outlives it."""

    def __init__(self, cluster, member):
        self._member = member
        self._snapshot = member.directory.with_suffix(".snapshot")
        if can_mount():
            argv = [program("unshare"), "--mount", "sh", "-c", "echo entered; exec sleep infinity"]
            holder = Daemon(argv, member.directory.with_suffix(".namespace.log"))
            cluster.cleanups.callback(holder.kill)
            holder.wait_until(lambda: "entered" in holder.output(), "a new mount namespace")
            member.wrapper = [program("nsenter"), f"--mount=/proc/{holder.process.pid}/ns/mnt"]

    def take_snapshot(self):
        """Of one instant, as a storage system takes it."""
        member = self._member
        shutil.rmtree(self._snapshot, ignore_errors=True)
        self._snapshot.mkdir()
        # Twice, for a backend that was forked while the first signals were sent.
        with member.frozen(agent=True, postgres=True), member.frozen(postgres=True):
            _copy([member.pgdata, member.state], self._snapshot)

    def wipe(self):
        self._member.kill()
        shutil.rmtree(self._member.pgdata, ignore_errors=True)
        shutil.rmtree(self._member.state, ignore_errors=True)

    def put_snapshot_back(self):
        self.wipe()
        _copy(self._snapshot.iterdir(), self._member.directory)

    def make_read_only(self):
        self._mount("--bind", "-o", "ro", self._member.directory, self._member.directory)

    def make_writable(self):
        """The mount stays, since a process may have its working directory in it."""
        self._mount("-o", "remount,bind,rw", self._member.directory)

    def _mount(self, *arguments):
        assert self._member.wrapper, "only in the member's own namespace"
        subprocess.run([*self._member.wrapper, program("mount"), *arguments], check=True, timeout=30)


def _copy(sources, directory):
    subprocess.run(["cp", "-a", *sources, directory], check=True, timeout=120)
