"""Once the faults have stopped: one primary, with all others streaming.

A person helps only where the manual says that one must, and does what the status or a refusal tells them to.
"""

_ROUND_SECONDS = 3
_PATIENCE_SECONDS = 120
_ROUNDS_BEFORE_FORCE = 4


def heal(world):
    person, end = Person(world), world.now + _PATIENCE_SECONDS
    began, rounds = world.now, 0

    def is_healed():
        return world.is_whole() and world.invariants.last_commit.at > began

    while not world.comes_true(is_healed, _ROUND_SECONDS, every=0.1):
        # Each refusal may take 20 s, and the person must have had the chance to use force.
        if world.now > end and rounds > _ROUNDS_BEFORE_FORCE + 1:
            stall(world, "the cluster heals", world.pods.values())
        person.help()
        rounds += 1
    world.invariants.check_nothing_is_lost(world.primary.server)
    for pod in world.pods.values():
        world.invariants.check_data_is_whole(pod)
    world.wait(0)


def stall(world, invariant, pods):
    statuses = {pod: world.status(pod) for pod in pods}
    lines = (f"\n    {pod}: {status.get('phase')}: {status.get('reason')}" for pod, status in statuses.items())
    world.fail(invariant, f"not by {world.now:.0f}s{''.join(lines)}")
    world.wait(0)


class Person:
    def __init__(self, world):
        self._world = world
        self._rounds_advised_to_force = 0

    def help(self):
        world = self._world
        statuses = {pod: world.status(pod) for pod in list(world.pods.values())}
        reasons = {pod: status.get("reason") or "" for pod, status in statuses.items()}
        for pod, reason in reasons.items():
            if "`pgpod unfence`" in reason:
                world.send(pod, "unfence")
            elif any(warning["code"] == "paused" for warning in statuses[pod].get("warnings", ())):
                world.send(pod, "resume")
            elif "is still there; move it" in reason:
                world.tell(f"what {pod} has set aside is moved away")
                pod.volume.set_aside.clear()
            elif "`pgpod reinit`" in reason and world.primary:
                world.count("excuse", "healing needs reinit")
                world.send(pod, "reinit")
            elif "demote one of the two" in reason and pod is not self._by_wal()[0]:
                world.send(pod, "demote", primary=self._by_wal()[0].address)
        if world.writers or not all(statuses.values()) or any("unfence" in reason for reason in reasons.values()):
            self._rounds_advised_to_force = 0
            return
        is_automatic = world.uses_lease and all(pod.settings.failover == "automatic" for pod in world.pods.values())
        if not is_automatic or any("`pgpod promote" in reason for reason in reasons.values()):
            self._promote()

    def _by_wal(self):
        """Those with data, the best first."""

        def rank(pod):
            data = pod.volume.data
            return not data.damage, data.wal[-1].timeline, len(data.wal), pod.settings.candidate

        return sorted((pod for pod in self._world.pods.values() if pod.volume.data), key=rank, reverse=True)

    def _promote(self):
        world, advice = self._world, []
        for pod in self._by_wal():
            call = world.call(pod, "promote")
            if call.status in (200, 202) or world.writers:
                return
            advice.append(call.error.get("message", ""))
        self._rounds_advised_to_force += any("--force" in words for words in advice)
        # With every member back and nothing lost, needing force is a stall.
        if self._rounds_advised_to_force >= _ROUNDS_BEFORE_FORCE and world.limits.may_need_force:
            self._rounds_advised_to_force = 0
            world.count("excuse", "healing needs force")
            self._force()

    def _force(self):
        """The member with the most WAL may be unable to open: it was rewound to a primary that then lost WAL."""
        world = self._world
        for pod in self._by_wal():
            call = world.call(pod, "promote", force=True)
            if "delete lease" in call.error.get("message", ""):
                self._begin_without_lease(pod)
                return
            if call.status != 500 or world.writers:
                return

    def _begin_without_lease(self, pod):
        world = self._world
        world.count("excuse", "healing needs the Lease deleted")
        world.tell("the Lease is deleted, as the refusal advises")
        world.store.delete_lease()
        pod.kill()
        pod.start()
