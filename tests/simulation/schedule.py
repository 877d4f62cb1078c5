"""Turns a seed into a cluster, and into the faults and operations that befall it.

Most schedules are short and dense, and end with healing. In the others the faults never stop, outside a healthy
quorum that must serve all the same, since healing everything hides stalls.
"""

from tests.simulation import faults
from tests.simulation.faults import Faults
from tests.simulation.healing import heal, stall
from tests.simulation.world import Shape

_LASTING_SHARE = 0.15
_UNFOUNDED_SHARE = 0.1
_EVENTS = (
    *("/peer/v1/pledge", "/peer/v1/take-over", "/peer/v1/confirm", "/peer/v1/join", "/peer/v1/revoke"),
    *("Lease taken", "Lease released", "promotion", "standby.signal removed", "opening", "shutdown", "launch"),
    *("initdb", "clone", "rewind", "set aside"),
)
"""The moments at which a fault does most harm, and which a time drawn by chance would seldom hit."""
_LASTING_FAULTS = (
    *("kill", "cut_power", "terminate", "freeze_agent", "freeze_postgres", "pause_pod", "break_postgres"),
    *("isolate", "make_read_only", "stall_disk"),
)


def begin(world):
    """The part that the seeds of one family share. In some families the founding is left to be disturbed."""
    world.tell(str(world.shape))
    if world.chance("beginning").random() > _UNFOUNDED_SHARE:
        for pod in world.pods.values():
            pod.start()
        if not world.comes_true(world.is_whole, 60):
            stall(world, "the cluster is founded", world.pods.values())


def go_on(world):
    chance = world.chance("schedule")
    sick = _draw_sick_count(world.shape, chance)
    if world.primary and sick is not None and chance.random() < _LASTING_SHARE:
        _lasting_faults(world, chance, sick)
    else:
        _passing_faults(world, chance)


def draw_shape(chance):
    members = "abcde"[: chance.choice((2, 2, 3, 3, 3, 3, 3, 4, 4, 5))]
    shape = Shape(members, chance.choice(("kubernetes",) * 4 + ("none", "operator")))
    shape.lease_duration = chance.choice((4, 4, 4, 6, 10))
    shape.clock_drift = chance.choice((0, 0.04))
    if len(members) > 2 and chance.random() < 0.2:
        shape.settings_of[members[-1]] = {"candidate": False}
    shape.synchronous = min(chance.choice((0, 0, 1, 1, 1, 2)), len(members) - len(shape.settings_of) - 1)
    if shape.synchronous and chance.random() < 0.1:
        shape.settings_of[chance.choice(members[:2])] = {"synchronous_replicas": shape.synchronous - 1}
    if chance.random() < 0.12:
        shape.settings["failover"] = "manual"
    if chance.random() < 0.3:
        shape.settings["handover"] = shape.control_plane != "kubernetes"
    if chance.random() < 0.3:
        shape.settings["failover_max_lag"] = chance.choice(("64Ki", "256Ki"))
    if chance.random() < 0.2:
        shape.wal_keeps, shape.slot_keeps = chance.choice((0, 16)), chance.choice((16, 10_000))
    return shape


class _Striker:
    """Applies faults, and ends each in its time."""

    def __init__(self, world, chance):
        self._world = world
        self.faults = Faults(world, chance)
        self._ends, self._planned = {}, []

    def strike(self, kind, pod, seconds):
        world = self._world
        for writer in world.writers:
            writer.server.commit()
        world.tell(f"{kind} {pod}")
        if end := getattr(self.faults, kind)(pod):
            timer = world.scheduler.after(seconds, self._end, number := world.next_number())
            self._ends[number] = timer, end, f"end of {kind} {pod}"

    def strike_later(self, delay, kind, pod):
        self._planned.append(self._world.scheduler.after(delay, self.strike, kind, pod, 1))

    def _end(self, number):
        timer, end, words = self._ends.pop(number)
        timer.cancel()
        self._world.tell(words)
        end()

    def end_all(self):
        for timer in self._planned:
            timer.cancel()
        for number in list(self._ends):
            self._end(number)
        self._world.network.interceptors.clear()


class _Rounds:
    """In each: some conditions, an upset of the primary, and more faults in the midst of what follows from that."""

    def __init__(self, world, chance):
        self._world, self._chance = world, chance
        self._duration = world.shape.lease_duration
        self.striker = _Striker(world, chance)
        unfit = () if world.uses_lease else faults.NEEDS_LEASE
        unfit += faults.NEEDS_CONTROL_PLANE if world.shape.control_plane == "none" else ()
        # A schedule favours a few kinds, so that those meet each other often.
        kinds = faults.CONDITIONS | faults.UPSETS | faults.OTHERS
        self._weights = {
            kind: 0 if kind in unfit else weight * chance.choice((1, 1, 1, 10)) for kind, weight in kinds.items()
        }

    def _strike(self, kinds, likely_pod, lasts):
        world, chance = self._world, self._chance
        (kind,) = chance.choices(list(kinds), [self._weights[kind] for kind in kinds])
        pods = list(world.pods.values())
        pod = likely_pod if likely_pod in pods else chance.choice(pods)
        self.striker.strike(kind, pod, chance.choice(lasts) * self._duration * chance.uniform(0.5, 1.5))

    def _sometimes(self, share, pod):
        return pod if self._chance.random() < share else None

    def _pause(self, *longest):
        self.striker.faults.take_snapshots()
        self._world.wait(self._chance.choice(longest) * self._chance.random())

    def play(self):
        world, chance = self._world, self._chance
        for _ in range(chance.choice((0, 1, 1, 2, 3))):
            self._strike(faults.CONDITIONS, self._sometimes(0.4, world.primary), (1, 2, 4))
            self._pause(0.1, 1, self._duration)
        self._strike(faults.UPSETS, self._sometimes(0.85, world.primary), (0.1, 0.5, 2, 3))
        if not _fails_over(world) or chance.random() < 0.25:
            self._ask_for_promotions()
        for _ in range(chance.choice((0, 1, 1, 2, 3, 4))):
            self._strike(self._weights, self._sometimes(0.5, self._wait_for_a_moment()), (0.05, 0.3, 1, 2))
        self._pause(0.1, 1)
        world.comes_true(lambda: world.primary, self._duration * chance.choice((0.2, 1.5)))
        self._pause(0.1, 1, 1.5 * self._duration)

    def _ask_for_promotions(self):
        world, chance = self._world, self._chance
        replicas = [pod for pod in world.pods.values() if not pod.is_writable] or list(world.pods.values())
        for _ in range(chance.choice((1, 1, 2))):
            delay = chance.choice((0.3, 2, 1.5 * self._duration if world.uses_lease else 2)) * chance.random()
            self.striker.strike_later(
                delay, "force_promote" if chance.random() < 0.1 else "promote", chance.choice(replicas)
            )

    def _wait_for_a_moment(self):
        """Returns the pod that was in the midst of something."""
        chance = self._chance
        if chance.random() < 0.25:
            self._pause(0.02, 0.3, self._duration)
            return None
        steps = int(chance.choice((3, 20, 100)) * chance.random())
        event = self._world.wait_for_event(*chance.sample(_EVENTS, 7), timeout=1.3 * self._duration, steps_more=steps)
        return event and event[1]


def _fails_over(world):
    return world.uses_lease and "failover" not in world.shape.settings


def _passing_faults(world, chance):
    rounds = _Rounds(world, chance)
    if world.primary:
        world.wait(chance.choice((0.1, 1, world.shape.lease_duration)))
    else:
        for pod in world.pods.values():
            world.scheduler.after(chance.expovariate(2), pod.start)
    for _ in range(chance.choice((1, 1, 2, 2, 3))):
        if chance.random() < 0.5:
            rounds.striker.end_all()
            world.wait(chance.choice((0, 0.5, 2)))
        rounds.play()
    world.tell("the faults stop")
    rounds.striker.end_all()
    heal(world)


def _draw_sick_count(shape, chance):
    """As many as can be spared: a commit needs W + 1 members, and a failover all but W."""
    candidates = len(shape.members) - sum(not more.get("candidate", True) for more in shape.settings_of.values())
    if any("synchronous_replicas" in more for more in shape.settings_of.values()):
        return None
    spare = min(shape.synchronous, candidates - shape.synchronous - 1) if shape.synchronous else candidates - 1
    return chance.randint(1, spare) if spare else 0 if shape.control_plane != "none" else None


def _lasting_faults(world, chance, count):
    shape, striker = world.shape, _Striker(world, chance)
    world.wait(shape.lease_duration)
    fails_over = _fails_over(world) and "failover_max_lag" not in shape.settings
    replicas = [pod for pod in world.pods.values() if pod is not world.primary]
    sick = chance.sample(replicas, count)
    if sick and fails_over and chance.random() < 0.8:
        sick[0] = world.primary
    healthy = [pod for pod in world.pods.values() if pod not in sick]
    world.tell(f"faults never stop for {sick or 'the control plane'}")
    if not sick:
        striker.strike("stop_store", world.primary, 10_000)
    for pod in sick:
        world.wait(chance.random())
        _keep_striking(world, striker, pod, chance.choice(_LASTING_FAULTS), chance.choice((None, None, chance)))
    world.wait(1.5 * shape.lease_duration)
    since = world.now

    def serves():
        return world.is_whole(healthy) and world.invariants.last_commit.at > since

    if not world.comes_true(serves, 90 + 6 * shape.lease_duration, every=0.1):
        stall(world, "a healthy quorum serves", healthy)
    world.invariants.check_nothing_is_lost(world.primary.server)
    world.wait(0)


def _keep_striking(world, striker, pod, kind, chance):
    """For good; or, given a generator, over and over with short breaks."""
    seconds = chance.uniform(0.5, 2 * world.shape.lease_duration) if chance else 10_000
    striker.strike(kind, pod, seconds)
    if chance:
        world.scheduler.after(seconds + chance.uniform(0.1, 3), _keep_striking, world, striker, pod, kind, chance)
