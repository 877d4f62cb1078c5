"""Private network, UTS and mount namespaces. They are invisible outside, and end with the test."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.harness.daemon import Daemon
from tests.harness.tools import program

_CLONE_NEWNET = 0x40000000
_setns = ctypes.CDLL(None, use_errno=True).setns


class Host:
    def __init__(self, directory):
        directory.mkdir()
        self.directory = directory
        self._daemons = []
        argv = [program("unshare"), "--net", "--mount", "--uts", "sh", "-c", "echo entered; exec sleep infinity"]
        holder = self.own(Daemon(argv, directory / "namespaces.log"))
        holder.wait_until(lambda: "entered" in holder.output(), "new namespaces")
        self.pid = holder.process.pid
        self.wrapper = [program("nsenter"), "--target", str(self.pid), "--net", "--mount", "--uts"]
        self.ip("link set lo up")

    def own(self, daemon):
        self._daemons.append(daemon)
        return daemon

    def start(self, name, *argv, **options):
        return self.own(Daemon([*self.wrapper, *argv], self.directory / f"{name}.log", **options))

    def run(self, *argv, check=True, stdin="", env=None):
        argv = [str(word) for word in (*self.wrapper, *argv)]
        done = subprocess.run(argv, input=stdin, env=env, capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), f"{argv}: {done.stdout}{done.stderr}"
        return done

    def ip(self, *commands):
        self.run(program("ip"), "-batch", "-", stdin="\n".join(commands))

    def nft(self, rules):
        self.run(program("nft"), "--file", "-", stdin=f"{rules}\n")

    def drop(self, protocol, port):
        """Drops packets to this host's port, with a rule in the nftables table `firewall`."""
        chain = f"type filter hook prerouting priority -300; iifname != lo {protocol} dport {port} drop;"
        self.nft(f"table ip firewall {{ chain incoming {{ {chain} }}; }}")

    def inside(self, work):
        """Calls `work` in a thread that has this host's network, though not its name servers."""

        def enter_and_work():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                assert _setns(namespace.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
            return work()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_work).result()

    def close(self):
        while self._daemons:
            self._daemons.pop().kill()
