"""The votes of fast failovers, as the network and the disks show them."""

from collections import defaultdict

import orjson


class FastVotes:
    def __init__(self, world):
        self._world = world
        self._granted = defaultdict(set)
        """The names of the voters, by the version of the Lease."""
        self._last_writer = None

    def on_grant(self, pod, request):
        world, version = self._world, orjson.loads(request.body)["leaseVersion"]
        world.count("check", "a detachment is on disk before it is granted")
        is_still_open = world.store.lease and world.store.lease.version == version
        if is_still_open and _detached_at(pod) != version:
            world.fail("a detachment is on disk", f"{pod} grants one, although the intent on its disk is {pod.intent}")
        self._granted[version].add(pod.name)

    def on_lease_write(self, process, before):
        """A holder is deposed only if it allowed that, and N - W replicas had detached against its last write."""
        holder, self._last_writer = self._last_writer, process
        limits = self._world.limits
        limits.note_lease_written_by(process)
        if not before or not before.holder or holder is process or _detached_at(process.pod) != before.version:
            return
        record = orjson.loads(before.record)
        voters = {process.pod.name, *self._granted[before.version]} & set(record["members"]) - {holder.pod.name}
        if record["fastFailover"] and len(voters) >= len(record["members"]) - record["synchronous"]:
            state = "is writable" if holder.is_alive and holder.pod.is_writable else "is gone"
            self._world.count("check", f"a fast failover, while the old primary {state}")
            limits.note_deposed(holder, voters)


def _detached_at(pod):
    return (pod.intent.get("detachedFrom") or {}).get("leaseVersion")
