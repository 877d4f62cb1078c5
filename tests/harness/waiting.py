"""Helpers that wait for a condition, so that tests need not sleep for a fixed time."""

import time

import psycopg

PATIENCE = 60


def until(condition, what, timeout=PATIENCE):
    """Returns the condition's first true value. A connection error counts as false."""
    deadline = time.monotonic() + timeout
    pause, last = 0.005, None
    while True:
        try:
            if last := condition():
                return last
        except (OSError, psycopg.OperationalError) as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"not within {timeout}s: {what() if callable(what) else what} (last: {last!r})")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)


def throughout(condition, what, seconds):
    """Asserts that the condition holds for that long. Use it to check that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), what() if callable(what) else what
        time.sleep(0.05)
