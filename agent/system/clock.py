"""The time, for all code that decides about roles. The simulator installs a clock of its own.

Rejected: the event loop's time. uvloop reads it once per iteration, and a deadline for writes must be fresh.
"""

import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic
"""Seconds that never go back. Only differences mean anything, and only within one process."""
wall_time_ns: Callable[[], int] = time.time_ns
"""Since the epoch. For people to read, and for breaking ties; no deadline depends on it."""


def wall_time() -> float:
    return wall_time_ns() / 1e9


def install(monotonic: Callable[[], float], wall_ns: Callable[[], int]) -> None:
    global now, wall_time_ns
    now, wall_time_ns = monotonic, wall_ns
