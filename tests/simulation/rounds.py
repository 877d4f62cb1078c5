"""The rounds that a schedule is made of.

Faults drawn blindly seldom line up, since the protocol fails only where two or three meet in one short window. So most
rounds first steer the cluster into a delicate state, and leave to chance who is struck there, by what, and when.
"""

from tests.simulation import faults
from tests.simulation.striker import Striker

_HANDOVER = ("shutdown", "/peer/v1/take-over", "/peer/v1/revoke")
_PROMOTION = ("Lease taken", "promotion", "standby.signal removed", "opening")
_REJOINING = ("/peer/v1/join", "clone", "rewind", "set aside", "launch")
_EVENTS = (*_HANDOVER, *_PROMOTION, *_REJOINING, "/peer/v1/pledge", "/peer/v1/confirm", "Lease released", "initdb")

_SILENCING = ("kill", "cut_power", "isolate", "isolate", "freeze_agent", "pause_pod")
_LOSING_WAL = ("old_volume", "old_volume", "blank_volume")
_INTERRUPTING = ("restart_agent", "restart_agent", "crash_postgres", "fence", "terminate", "make_read_only")


def fails_over(world):
    return world.uses_lease and "failover" not in world.shape.settings


class Rounds:
    def __init__(self, world, chance):
        self._world, self._chance = world, chance
        self._duration = world.shape.lease_duration
        self.striker = Striker(world, chance)
        # A schedule favours a few kinds, so that those meet each other often.
        self._weights = {
            kind: 0 if kind in self.striker.unfit else weight * chance.choice((1, 1, 1, 10))
            for kind, weight in (faults.CONDITIONS | faults.UPSETS | faults.OTHERS).items()
        }

    def play_one(self):
        world, chance = self._world, self._chance
        weights = {self._anything: 5, self._uneven_replicas: 5, self._handover: 4, self._interrupted_promotion: 3}
        weights |= {self._divergence: 2} | ({self._failsafe: 4, self._namesake: 2} if world.uses_lease else {})
        weights |= self._own_rounds()
        primary = world.primary
        (play,) = chance.choices(list(weights), list(weights.values())) if primary else (self._anything,)
        world.count("round", play.__name__.strip("_"))
        self._pause(0.3)
        play(primary, [pod for pod in world.pods.values() if pod is not primary])
        for _ in range(chance.choice((0, 0, 0, 1, 2))):
            self._strike_in_the_midst()
        self._pause(0.1, 1)
        world.comes_true(lambda: world.primary not in (None, primary), self._duration * chance.choice((0.2, 1.5)))
        self._pause(0.1, 1)

    def _own_rounds(self):
        """More rounds, with their weights, for a subclass."""
        return {}

    # The rounds

    def _anything(self, primary, _):
        chance = self._chance
        for _ in range(chance.choice((0, 1, 1, 2, 3))):
            self._strike_any(faults.CONDITIONS, self._sometimes(0.4, primary), (1, 2, 4))
            self._pause(0.1, 1, self._duration)
        self._strike_any(faults.UPSETS, self._sometimes(0.85, self._world.primary), (0.1, 0.5, 2, 3))
        self._ask_for_promotions()
        for _ in range(chance.choice((1, 1, 2, 3))):
            self._strike_in_the_midst()

    def _uneven_replicas(self, primary, replicas):
        """Some replicas fall behind. Then the primary goes, and often those that had kept up."""
        chance = self._chance
        spare = max(1, len(replicas) - self._world.shape.synchronous)
        behind = chance.sample(replicas, chance.randint(1, spare))
        ahead = [pod for pod in replicas if pod not in behind]
        cuts = [self._strike(("cut_replication", "cut_replication", "isolate"), pod, (3,)) for pod in behind]
        for pod in self._some(ahead, 0.3):
            self._strike(("slow_replay", "hold_replay"), pod, (2,))
        self._world.write_burst(chance.choice((0.1, 0.5)))
        self._world.wait(0.5)
        self._pause(0.1, 0.5 * self._duration, 1.5 * self._duration)
        for pod in self._some(ahead, 0.75):
            self._strike((*_SILENCING, *_SILENCING, *_INTERRUPTING, *_LOSING_WAL), pod, (0.3, 3, 3))
        if chance.random() < 0.3:
            self._strike(_LOSING_WAL, primary, (0.05,))
        else:
            self._strike((*_SILENCING, "terminate", "fence", "demote"), primary, (0.3, 3, 3))
        self.striker.end(*self._some(cuts, 0.7))
        self._ask_for_promotions(behind)

    def _handover(self, primary, replicas):
        """The old primary or its candidate is struck between the shutdown and the promotion."""
        chance, world = self._chance, self._world
        candidate = chance.choice(replicas)
        if chance.random() < 0.5:
            self.striker.strike("disturb_next_call", primary, 0, "/peer/v1/take-over")
        if chance.random() < 0.3:
            self._strike(("delay_streams", "slow_replay", "disturb_next_call", "cut_from_store"), candidate, (2,))
        world.write_burst(0.3)
        if chance.random() < 0.8 or not primary.settings.hands_over:
            self.striker.strike("switchover", chance.choice((primary, primary, candidate)), self._duration, candidate)
        else:
            self._strike(("terminate",), primary, (0.5, 2))
        for events in (("shutdown",), (*_HANDOVER, *_PROMOTION)):
            if self._wait_for(events, 3) and chance.random() < 0.6:
                links = ("cut_replication", "cut_replication", "lose_replies", "cut_from_store", "promote")
                pod = chance.choice((primary, candidate, chance.choice(replicas)))
                self._strike((*_SILENCING, *_INTERRUPTING, *links, *links), pod, (0.1, 1, 2))
        self._pause(1, 8)

    def _interrupted_promotion(self, primary, _):
        """The successor is struck before the others have followed it, and another has to take over."""
        self._strike((*_SILENCING, "demote", "fence", "terminate"), primary, (1.2, 4))
        self._ask_for_promotions()
        if successor := self._wait_for([self._chance.choice((*_PROMOTION, "opening", "opening"))], 2 * self._duration):
            self._strike((*_SILENCING, *_SILENCING, *_INTERRUPTING), successor, (0.1, 3, 3))
            self._pause(0.5)
            self._ask_for_promotions([pod for pod in self._world.pods.values() if pod is not successor])
            self._world.comes_true(lambda: self._world.primary not in (None, successor), 2.5 * self._duration)

    def _divergence(self, primary, replicas):
        """The primary writes what nobody gets, is replaced, and returns while its successor lacks replicas."""
        chance, world = self._chance, self._world
        cut = self._strike(("cut_replication",), primary, (4,))
        world.write_burst(0.3)
        self._pause(0.5)
        upset = self._strike((*_SILENCING, "terminate"), primary, (4,))
        self._ask_for_promotions(force_share=0.7)
        if successor := self._wait_for(["opening"], 2 * self._duration):
            for pod in self._some([pod for pod in replicas if pod is not successor], 0.7):
                self._strike(("cut_replication", "kill"), pod, (1,))
        self.striker.end(cut, upset)
        if chance.random() < 0.5 and (pod := self._wait_for(chance.sample(_REJOINING, 2), 2)):
            self._strike((*_SILENCING, *_INTERRUPTING), chance.choice((pod, primary)), (0.1, 1))
        self._pause(2)

    def _failsafe(self, primary, replicas):
        """The primary has lost the store, and goes on by the promises of those that it still reaches."""
        chance = self._chance
        self._strike(("cut_from_store",) * 5 + ("lose_replies_of_store",), primary, (4,))
        self._pause(0.1, 0.1, self._duration)
        far = chance.sample(replicas, max(1, len(replicas) - chance.choice((0, 1, 1, 2))))
        cuts = [self.striker.strike("cut_one_link", primary, 4 * self._duration, pod) for pod in far]
        self._ask_for_promotions(far)
        self._world.wait(0.8 * self._duration)
        for _ in range(chance.randint(1, 4)):
            event = self._world.wait_for_event("/peer/v1/confirm", "Lease taken", timeout=self._duration, steps_more=0)
            if event and event[0] == "Lease taken":
                self._strike(("lose_replies_of_store", "cut_from_store"), event[1], (0.7, 2))
                self.striker.end(*cuts)
                self._pause(self._duration)
                return
            if event and chance.random() < 0.6:
                self._world.wait(0.02)
                self.striker.strike("cut_one_link", primary, 2 * self._duration, event[1])
                self._strike(("restart_agent", "restart_agent", "restart_agent", "promote"), event[1], (1,))
                for _ in range(2):
                    self.striker.strike_later(0.8 * self._duration * chance.random(), "promote", chance.choice(far))
                self._world.wait(0.5 * self._duration)

    def _namesake(self, primary, replicas):
        chance = self._chance
        if chance.random() < 0.8:
            self._strike(("isolate", "isolate", "cut_from_store", "cut_from_store", "split", "kill"), primary, (1, 3))
        self._pause(0, 0.5)
        self._strike(("namesake",), self._sometimes(0.85, primary) or chance.choice(replicas), (1, 3))
        self._pause(1, 2 * self._duration)

    # Their parts

    def _sometimes(self, share, pod):
        return pod if self._chance.random() < share else None

    def _some(self, items, share):
        return [item for item in items if self._chance.random() < share]

    def _pause(self, *longest):
        self.striker.faults.take_snapshots()
        self._world.wait(self._chance.choice(longest) * self._chance.random())

    def _strike(self, kinds, pod, lease_durations):
        seconds = self._chance.choice(lease_durations) * self._duration * self._chance.uniform(0.7, 1.3)
        return self.striker.strike(self._chance.choice(kinds), pod, seconds)

    def _strike_any(self, kinds, pod, lease_durations):
        drawn = self._chance.choices(list(kinds), [self._weights[kind] for kind in kinds])
        self._strike(drawn, pod or self._chance.choice(list(self._world.pods.values())), lease_durations)

    def _wait_for(self, events, timeout):
        """Until a few callbacks after one of them. Returns its pod."""
        steps = int(self._chance.choice((3, 20, 100)) * self._chance.random())
        event = self._world.wait_for_event(*events, timeout=timeout, steps_more=steps)
        return event and event[1]

    def _strike_in_the_midst(self):
        pod = self._wait_for(self._chance.sample(_EVENTS, 7), self._chance.choice((0.3, 1.3 * self._duration)))
        self._strike_any(self._weights, self._sometimes(0.5, pod), (0.05, 0.3, 1, 2))

    def _ask_for_promotions(self, pods=(), force_share=0.1):
        """As a person would where nothing fails over by itself, and now and then where something does."""
        world, chance = self._world, self._chance
        if fails_over(world) and chance.random() < 0.7:
            return
        pods = pods or [pod for pod in world.pods.values() if not pod.is_writable] or list(world.pods.values())
        for _ in range(chance.choice((1, 1, 2))):
            delay = chance.choice((0.3, 1.1 * self._duration if world.uses_lease else 2)) * chance.uniform(0.8, 1.3)
            is_forced = chance.random() < (0.1 if world.uses_lease else force_share)
            self.striker.strike_later(delay, "force_promote" if is_forced else "promote", chance.choice(pods))
