"""The clusters and the rounds of the seeds that have fast failover. No other seed draws anything here."""

from tests.simulation.network import NEVER, Fate
from tests.simulation.rounds import Rounds
from tests.simulation.world import Shape

_INTERRUPTING = (
    *("restart_agent", "restart_agent", "restart_agent", "cut_power", "crash_postgres", "cut_from_store"),
    *("lose_replies_of_store", "make_read_only", "stall_disk", "freeze_agent", "old_volume", "promote"),
)


def draw_fast_shape(chance):
    members = "abcde"[: chance.choice((3, 3, 3, 3, 4, 4, 5))]
    shape = Shape(members, synchronous=chance.choice((1, 2)) if len(members) > 3 else 1)
    shape.lease_duration = chance.choice((4, 6, 10))
    shape.clock_drift = chance.choice((0, 0.04))
    shape.settings["fast_failover"] = chance.choice(("500ms", "500ms", "1s"))
    if chance.random() < 0.2:
        shape.settings["synchronous_mode"] = "preferred"
    if chance.random() < 0.2:
        shape.settings["handover"] = False
    if chance.random() < 0.05:
        shape.settings_of[chance.choice(members)] = {"fast_failover": "off"}
    return shape


class FastRounds(Rounds):
    def _own_rounds(self):
        return {self._live_primary: 25, self._vote_in_doubt: 15}

    def _silence(self, primary, replicas):
        """The primary is alive, and does not learn from the store what happens. Returns what keeps it silent."""
        if self._chance.random() < 0.75:
            self._strike(("cut_from_store",) * 4 + ("delay_streams",), primary, (0.5, 2, 2))
        self._world.write_burst(0.3)
        if self._chance.random() < 0.25:
            return [self._strike(("pause_pod",), primary, (2,))]
        far = replicas if self._chance.random() < 0.7 else self._chance.sample(replicas, len(replicas) - 1)
        return [self.striker.strike("cut_one_link", primary, 2 * self._duration, pod) for pod in far]

    def _live_primary(self, primary, replicas):
        """It comes back to its replicas at some moment of their election, and some of them are struck there."""
        chance, world = self._chance, self._world
        cuts = self._silence(primary, replicas)
        events = ("/peer/v1/suspect", "/peer/v1/detach", "Lease taken", "promotion")
        first = chance.randrange(len(events))
        for index, event in enumerate(events):
            if not (pod := self._wait_for([event], 1 if index else 3)):
                break
            if index == first:
                self.striker.end(*self._some(cuts, 0.9))
            if index and chance.random() < 0.4:
                self._strike(_INTERRUPTING, chance.choice((pod, chance.choice(replicas))), (0.02, 0.3, 1))
            if index > 1 and chance.random() < 0.3:
                self.striker.strike("cut_one_link", pod, self._duration, chance.choice(replicas))
            if chance.random() < 0.04:
                self._strike(("delete_lease", "crash_postgres", "restart_agent", "switchover"), primary, (0.1,))
        self.striker.end(*self._some(cuts, 0.9))
        for _ in range(3):
            world.write_burst(1)
            self._pause(1)

    def _vote_in_doubt(self, primary, replicas):
        """The candidate's write to the Lease is late or unanswered, while the voters see the primary again."""
        chance, world = self._chance, self._world
        delay = self._duration * chance.choice((0.3, 0.3, 0.3, 1.2)) * chance.uniform(0.7, 1.3)
        fate = chance.choice((Fate(delay), Fate(delay), Fate(delay), Fate(0, delay), Fate(NEVER), Fate(0, NEVER)))
        held = world.intercept("lease write", fate, when=lambda message: not message.body.is_renewal)
        cuts = self._silence(primary, replicas)
        if world.comes_true(lambda: held, 3, every=0.02):
            for pod in replicas:
                if chance.random() < (0.15 if pod is held[0].sender.pod else 0.8):
                    self._strike(chance.choice((("restart_agent",), _INTERRUPTING)), pod, (0.02, 0.3))
        self.striker.end(*cuts)
        world.write_burst(2)
        self._pause(2, self._duration)
