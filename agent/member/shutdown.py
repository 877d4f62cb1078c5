"""How far the agent's own shutdown has come."""

import math

from agent.system import clock
from agent.system.waiting import Notifier


class Shutdown:
    def __init__(self, changed: Notifier) -> None:
        self._changed = changed
        self.has_begun = False
        """A signal has come. The server may still run, until its role is handed over."""
        self.began_at = math.inf
        self.stops_server = False
        self.deadline = math.inf

    def begin(self, seconds: float) -> None:
        self.has_begun, self.began_at, self.deadline = True, clock.now(), clock.now() + seconds
        self._changed.notify()

    def stop_server(self) -> None:
        self.stops_server = True
        self._changed.notify()

    def seconds_left(self, at_most: float) -> float:
        return min(at_most, max(0, self.deadline - clock.now()))
