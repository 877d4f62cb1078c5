"""Virtual time: one scheduler for the world, and under it one event loop for each run of an agent.

Freezing an agent is not stepping its loop, and killing it is never stepping that loop again. The scheduler can be
stopped between any two callbacks, so a fault can strike at any `await`.
"""

import asyncio
import itertools
import math
import random
import time
from collections import deque
from contextlib import suppress
from heapq import heappop, heappush

from agent.system import clock, randomness

# A real timer is never early, whatever rounding does, and a loop of timers with no delay still lets time pass.
_TIMER_LATENESS = 1e-5


class Handle:
    __slots__ = ("args", "callback", "context", "loop")

    def __init__(self, callback, args, context=None, loop=None):
        self.callback = callback
        self.args = args
        self.context = context
        self.loop = loop

    def cancel(self):
        self.callback = self.args = None


class Scheduler:
    def __init__(self):
        self.now = 0.0
        self.steps = 0
        """Callbacks run so far."""
        self.stop_at = math.inf
        """`run` returns when `steps` comes to this."""
        self.current = None
        """The loop that ran last."""
        self.runnable = deque()
        self._timers = []
        self._order = itertools.count()

    def after(self, delay, callback, *args):
        return self.add(self.now + delay, Handle(callback, args))

    def add(self, moment, handle):
        heappush(self._timers, (moment, next(self._order), handle))
        return handle

    def run(self, until):
        """Whether it came as far as `until`."""
        timers, runnable = self._timers, self.runnable
        try:
            while self.steps < self.stop_at:
                if runnable:
                    self._step(runnable[0])
                elif not timers or timers[0][0] > until:
                    self.now = max(self.now, until)
                    return True
                else:
                    moment, _, handle = heappop(timers)
                    if handle.callback is None:
                        continue
                    self.now = moment
                    if handle.loop:
                        handle.loop.enqueue(handle)
                    else:
                        self.steps += 1
                        handle.callback(*handle.args)
            return False
        finally:
            self.leave()

    def _step(self, loop):
        ready = loop.ready
        if not loop.is_held:
            if self.current is not loop:
                self.enter(loop)
            while ready and not loop.is_held:
                if self.steps >= self.stop_at:
                    return
                handle = ready.popleft()
                if (callback := handle.callback) is None:
                    continue
                self.steps += 1
                if handle.context is None:
                    callback(*handle.args)
                else:
                    handle.context.run(callback, *handle.args)
        loop.is_queued = False
        self.runnable.popleft()

    def enter(self, loop):
        self.current = loop
        asyncio._set_running_loop(loop)
        clock.install(loop.time, loop.wall_time_ns)
        randomness.install(loop.chance)

    def leave(self):
        self.current = None
        asyncio._set_running_loop(None)
        clock.install(time.monotonic, time.time_ns)
        randomness.install(_SYSTEM_RANDOM)


_SYSTEM_RANDOM = random.SystemRandom()


class _Task(asyncio.Task):
    """Hashed by its number and not by its address, so that a set of tasks has the same order in every replay."""

    def __hash__(self):
        return self.number


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self, scheduler, name, chance, on_error, *, offset, rate, wall_offset):
        self.name = name
        self.chance = chance
        self.ready = deque()
        self.is_queued = self.is_held = False
        self._scheduler = scheduler
        self._on_error = on_error
        self._offset, self._rate, self._wall_offset = offset, rate, wall_offset
        # Kept until the end, since collecting a killed agent's task would run its `finally` blocks.
        self._tasks = []

    def time(self):
        return self._offset + self._scheduler.now * self._rate

    def wall_time_ns(self):
        return int((self._wall_offset + self._scheduler.now * self._rate) * 1e9)

    def true_time(self, moment):
        return max((moment - self._offset) / self._rate, self._scheduler.now)

    def hold(self, is_held):
        self.is_held = is_held
        if self.ready and not self.is_queued:
            self.is_queued = True
            self._scheduler.runnable.append(self)

    def enqueue(self, handle):
        self.ready.append(handle)
        if not self.is_queued:
            self.is_queued = True
            self._scheduler.runnable.append(self)
        return handle

    def call_soon(self, callback, *args, context=None):
        return self.enqueue(Handle(callback, args, context))

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        moment = self._scheduler.now + max(delay, 0) / self._rate + _TIMER_LATENESS
        return self._scheduler.add(moment, Handle(callback, args, context, self))

    def call_at(self, when, callback, *args, context=None):
        return self._scheduler.add(self.true_time(when) + _TIMER_LATENESS, Handle(callback, args, context, self))

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = _Task.__new__(_Task)
        task.number = len(self._tasks)
        task.__init__(coro, loop=self, **options)
        task._log_destroy_pending = False
        self._tasks.append(task)
        return task

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self._on_error(context)

    def close(self):
        """Once the simulation is over, and what the unfinished tasks still do can no longer matter."""
        self._on_error = lambda _: None
        self._scheduler.enter(self)
        for task in self._tasks:
            coroutine = None if task.done() else task.get_coro()
            for _ in range(20):
                if coroutine is None or coroutine.cr_frame is None:
                    break
                with suppress(BaseException):
                    coroutine.close()
        self._scheduler.leave()


def settle(future, result=None, error=None):
    """Unless whoever waited has given up."""
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
