"""A volume that is small enough for a test to fill."""

import subprocess
from pathlib import Path

from tests.harness.daemon import Daemon
from tests.harness.tools import program


class SmallVolume:
    """A tmpfs in a mount namespace that outlives the agent, and vanishes with the test."""

    def __init__(self, path, size):
        self.path = path
        path.mkdir()
        script = f'mount -t tmpfs -o size={size},mode=755 tmpfs "$0" && echo mounted && exec sleep 1000'
        self.holder = Daemon([program("unshare"), "--mount", "sh", "-c", script, path], path.with_suffix(".log"))
        self.holder.wait_until(lambda: "mounted" in self.holder.output(), "the volume")
        self.enter = [program("nsenter"), f"--mount=/proc/{self.holder.process.pid}/ns/mnt", f"--wd={Path.cwd()}"]

    def grow(self, size):
        subprocess.run([*self.enter, program("mount"), "-o", f"remount,size={size}", self.path], check=True)
