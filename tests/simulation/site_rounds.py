"""Schedules for two sites: faults at either while one follows the other, changes of sites, and disasters."""

from tests.simulation.healing import Person, stall
from tests.simulation.sites import SitesShape
from tests.simulation.striker import Striker
from tests.simulation.world import Shape

_FAULTS = (
    *("kill", "cut_power", "terminate", "restart_agent", "crash_postgres", "freeze_agent", "freeze_postgres"),
    *("isolate", "cut_from_store", "stop_store", "slow_replay", "break_postgres", "stall_disk"),
)
_PATIENCE_SECONDS = 150
_ROUND_SECONDS = 3
_ROUNDS_BEFORE_FORCE = 5


def draw_sites_shape(chance):
    def draw(names):
        shape = Shape(
            names[: chance.choice((2, 2, 3))], chance.choice(("kubernetes",) * 4 + ("none", "none", "operator"))
        )
        shape.lease_duration, shape.synchronous = 4, chance.choice((0, 1))
        if chance.random() < 0.3:
            shape.settings["standby_slot"] = "other_site"
        if chance.random() < 0.15:
            shape.wal_keeps = 16
        if (shape.control_plane, shape.synchronous, len(shape.members)) == (
            "kubernetes",
            1,
            3,
        ) and chance.random() < 0.5:
            shape.settings["fast_failover"] = "1s"
        return shape

    return SitesShape(draw("abc"), draw("xyz"))


def begin(world):
    world.tell(str(world.sites_shape))
    world.start()


def go_on(world):
    chance = world.chance("schedule")
    rounds = _Rounds(world, chance)
    world.wait(chance.choice((0.1, 1, 4)))
    for _ in range(chance.choice((1, 1, 2))):
        chance.choice((rounds.follow, rounds.change_sites, rounds.change_sites, rounds.disaster, rounds.rash))()
        world.tell("the faults stop")
        for striker in rounds.strikers.values():
            striker.end_all()
        world.cut_sites(is_cut=False)
        heal(world)


class _Rounds:
    def __init__(self, world, chance):
        self._world, self._chance = world, chance
        self.strikers = {site: Striker(site, chance) for site in world.sites}

    def _strike_soon(self, most):
        """Mostly at whoever leads, and within the moments that a change of sites takes."""
        chance = self._chance
        for _ in range(chance.randint(0, most)):
            site = chance.choice(self._world.sites)
            pods = list(site.pods.values())
            pod = chance.choice((site.primary or site.standby_leader or pods[0], chance.choice(pods)))
            self.strikers[site].strike_later(chance.expovariate(3), chance.choice(_FAULTS), pod)

    def follow(self):
        """Each site changes its own leader."""
        world, chance = self._world, self._chance
        for _ in range(chance.randint(1, 3)):
            site = chance.choice(world.sites)
            pod = site.primary or site.standby_leader or chance.choice(list(site.pods.values()))
            if chance.random() < 0.4:
                world.send(pod, "switchover")
            else:
                self.strikers[site].strike(chance.choice(_FAULTS), pod, chance.choice((1, 6, 12)))
            self._strike_soon(1)
            world.wait(chance.choice((0.3, 2, 8)))

    def change_sites(self):
        """As the manual says: the other site is promoted only once the demotion has succeeded."""
        world, old = self._world, self._world.active
        self._strike_soon(2)
        if world.call(self._chance.choice(list(old.pods.values())), "demote_cluster").status == 200:
            self._strike_soon(1)
            if leader := old.other.standby_leader:
                world.call(leader, "promote")
        world.wait(self._chance.choice((0.1, 2)))

    def disaster(self):
        """The active site is lost, or only cut off."""
        world, chance, old = self._world, self._chance, self._world.active
        if chance.random() < 0.6:
            world.cut_sites()
            world.write_burst(0.5)
            world.wait(chance.choice((0.5, 2)))
        for pod in old.pods.values() if chance.random() < 0.7 else ():
            self.strikers[old].strike("cut_power", pod, chance.choice((3, 100, 100)))
        self._strike_soon(1)
        if leader := old.other.standby_leader:
            world.call(leader, "promote", force=True)
        world.wait(chance.choice((0.1, 2, 6)))

    def rash(self):
        """Someone asks for a promotion while the source is only in trouble."""
        world, chance, active = self._world, self._chance, self._world.active
        if chance.random() < 0.5:
            world.cut_sites()
        self.strikers[active].strike(chance.choice(_FAULTS), active.primary or next(iter(active.pods.values())), 5)
        world.wait(chance.choice((0.05, 0.5, 3)))
        world.call(chance.choice(list(active.other.pods.values())), "promote")


def heal(world):
    """One site takes writes, and every member of both follows. A person does what a status or a refusal says."""
    began, rounds_unled = world.now, 0
    people = {site: Person(site) for site in world.sites}

    def is_healed():
        return world.is_whole() and world.active.invariants.last_commit.at > began

    while not world.comes_true(is_healed, _ROUND_SECONDS, every=0.1):
        if world.now > began + _PATIENCE_SECONDS:
            stall(world, "the sites heal", world.pods.values())
        if active := world.active:
            people[active].help()
            _help_standby(world, active.other)
        elif leader := _best_leader(world):
            rounds_unled += 1
            needs_force = rounds_unled > _ROUNDS_BEFORE_FORCE
            world.count("excuse", "healing needs a forced site") if needs_force else None
            world.call(leader, "promote", force=needs_force)
    world.active.invariants.check_nothing_is_lost(world.active.primary.server)
    for pod in world.pods.values():
        pod.world.invariants.check_data_is_whole(pod)
    world.note_settled()
    world.wait(0)


def _best_leader(world):
    leaders = [site.standby_leader for site in world.sites if site.standby_leader and site.standby_leader.volume.data]
    return max(leaders, key=lambda pod: (pod.volume.data.wal[-1].timeline, len(pod.volume.data.wal)), default=None)


def _help_standby(world, site):
    for pod in site.pods.values():
        if "is still there; move it" in (world.status(pod).get("reason") or ""):
            world.tell(f"what {pod} has set aside is moved away")
            pod.volume.set_aside.clear()
