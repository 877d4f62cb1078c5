"""Keeps two agents off one data directory, and clears away what a killed one left running."""

import fcntl
import hashlib
import logging
import os
import signal
import time
import uuid
from contextlib import suppress
from pathlib import Path

from agent.system.processes import signal_all
from agent.wire.errors import OperationalError

log = logging.getLogger(__name__)
_PREDECESSOR_SECONDS = 2
_LEFTOVER_GRACE_SECONDS = 0.5
_LEFTOVER_SECONDS = 30


def lock_directory(state: Path) -> int:
    """Holds the directory for as long as this process lives. Returns a second lock, for its children to inherit."""
    own = os.open(state, os.O_RDONLY | os.O_DIRECTORY)
    if not _lock(own, _PREDECESSOR_SECONDS):
        raise OperationalError(f"another pgpod holds {state}; stop it, or use another PGDATA")
    path = state / "lock"
    inherited = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    deadline = time.monotonic() + _LEFTOVER_SECONDS
    while not _lock(inherited, _LEFTOVER_GRACE_SECONDS):
        if time.monotonic() > deadline:
            raise OperationalError(f"processes that an earlier pgpod started still hold {path}; stop them")
        leftovers = _holders(path)
        log.warning("ending processes that an earlier agent left behind: %s", leftovers)
        signal_all(leftovers, signal.SIGKILL)
    return inherited


def lock_id(state: Path) -> str:
    """Identifies this directory's lock until the next reboot. A copy of the volume gets a different ID.

    Whoever holds the lock knows that every earlier run with the same ID is dead.
    """
    try:
        found, boot = state.stat(), Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return uuid.uuid4().hex[:16]
    return hashlib.sha256(f"{boot} {found.st_dev} {found.st_ino}".encode()).hexdigest()[:16]


def _lock(descriptor: int, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.01)
    return False


def _holders(path: Path) -> list[int]:
    """Returns the processes that share the lock, and not those that merely have the file open."""
    found, target = [], os.path.realpath(path)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            numbers = [fd for fd in os.listdir(f"/proc/{pid}/fd") if _leads_to(f"/proc/{pid}/fd/{fd}", target)]
            if any("FLOCK" in Path(f"/proc/{pid}/fdinfo/{fd}").read_text() for fd in numbers):
                found.append(int(pid))
    return found


def _leads_to(link: str, target: str) -> bool:
    with suppress(OSError):
        return os.readlink(link) == target
    return False
