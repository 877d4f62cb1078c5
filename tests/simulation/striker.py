"""Applies faults by name, and ends each in its time."""

from tests.simulation.faults import NEEDS_CONTROL_PLANE, NEEDS_LEASE, Faults


class Striker:
    def __init__(self, world, chance):
        self._world = world
        self.faults = Faults(world, chance)
        self._ends, self._planned = {}, []
        self.unfit = () if world.uses_lease else NEEDS_LEASE
        self.unfit += NEEDS_CONTROL_PLANE if world.shape.control_plane == "none" else ()

    def strike(self, kind, pod, seconds, *more):
        """Returns what `end` takes. A commit is always in flight, since that is when a fault can lose one."""
        world, number = self._world, self._world.next_number()
        if kind in self.unfit or pod.host not in world.pods:
            return number
        for writer in world.writers:
            writer.server.commit()
        world.tell(f"{kind} {pod}")
        world.count("fault", kind)
        if end := getattr(self.faults, kind)(pod, *more):
            self._ends[number] = end, f"end of {kind} {pod}"
            world.scheduler.after(seconds, self.end, number)
        return number

    def strike_later(self, delay, kind, pod):
        self._planned.append(self._world.scheduler.after(delay, self.strike, kind, pod, 1))

    def end(self, *numbers):
        for number in numbers:
            if number in self._ends:
                end, words = self._ends.pop(number)
                self._world.tell(words)
                end()

    def end_all(self):
        for timer in self._planned:
            timer.cancel()
        self.end(*self._ends)
        self._world.network.interceptors.clear()
