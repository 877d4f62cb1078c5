"""The limits that docs/guarantees.md states, and nothing else. This is the only place that excuses a broken invariant.

Each excuse quotes the limit that it stands for. One limit needs no code: clocks drift by at most 4% either way, within
"a tenth of the lease duration".
"""

import math
from dataclasses import dataclass
from functools import wraps

from agent.wire.errors import OperationalError
from tests.simulation.volume import position_of

# The watchdog's own delay, once it runs again.
_MOMENT_AFTER_PAUSE = 0.05


@dataclass
class _Force:
    request: object
    process: object
    until: float = math.inf
    """With the Lease, the next opening. Without it, when all members next follow one primary."""


@dataclass
class _OldCopy:
    """A volume that answers for a member and lacks some of its WAL, where the Lease's record does not show that."""

    name: str
    data: object
    until: float


def _counted(excuse):
    @wraps(excuse)
    def count(limits, *arguments):
        if granted := excuse(limits, *arguments):
            limits.world.count("excuse", f"{excuse.__name__}: {granted}" if granted is not True else excuse.__name__)
        return granted

    return count


class Limits:
    def __init__(self, world):
        self.world = world
        self._forces, self._old_copies = [], []
        self._paused_at = {}
        self._restored_at, self._is_record_old = None, False
        self._recorded = {}
        """For each timeline, the furthest position that the Lease has had on record, and whether it was final."""
        self.has_lost_lease = self.has_lost_volume = False
        self._settings = set()
        self._deposed = {}
        """The runs that a fast failover has taken the Lease from, each with its voters."""

    # What happened

    def note_force(self, pod, request):
        if not pod.is_writable:
            self._forces.append(_Force(request, pod.process))

    def note_refusal(self, request):
        self._forces = [force for force in self._forces if force.request is not request]

    def note_opening(self, pod):
        self._is_record_old = False
        if self.world.uses_lease:
            self._end_forces(pod.process)

    def note_commit(self):
        if self._is_forced() and not self.world.uses_lease and self.world.is_whole():
            self._end_forces()

    def _end_forces(self, opener=None):
        now = self.world.now
        for force in self._forces:
            if force.request.answered_at <= now or not force.process.is_alive or force.process is opener:
                force.until = min(force.until, now)

    def _is_forced(self, moment=None):
        return any(force.until >= (self.world.now if moment is None else moment) for force in self._forces)

    def note_settings(self):
        """Before each edit, and whenever they are asked for."""
        pods = self.world.pods.values()
        self._settings |= {(pod.settings.synchronous_replicas, pod.settings.synchronous_mode) for pod in pods}

    @property
    def fewest_replicas(self):
        """That any member's settings have ever let a commit wait for."""
        if not self._settings:
            self.note_settings()
        return min(0 if mode == "preferred" else number for number, mode in self._settings)

    def note_pause(self, pod):
        self._paused_at[pod.server] = self.world.now

    def note_record(self, process, record):
        known = self._recorded.get(record["timeline"], (0, False))
        self._recorded[record["timeline"]] = max(known[0], record["position"]), record["isFinal"]

    def note_deposed(self, process, voters):
        self._deposed[process] = voters

    def note_lease_written_by(self, process):
        self._deposed.pop(process, None)

    def note_lease_lost(self, *, is_restored=False):
        if is_restored:
            self._restored_at, self._is_record_old = self.world.now, True
        self.has_lost_lease = True
        record = self.world.store.record
        self._recorded = {record["timeline"]: (record["position"], record["isFinal"])} if record else {}

    def note_volume_replaced(self, pod, volume):
        self.has_lost_volume = True
        self._note_old_copy(pod.name, volume.data, self.world.now)

    def note_namesake(self, pod, twin):
        self.has_lost_volume = True
        self._note_old_copy(pod.name, twin.volume.data, math.inf)

    def note_namesake_removed(self, pod, survivor):
        self._old_copies = [copy for copy in self._old_copies if (copy.name, copy.until) != (pod.name, math.inf)]
        self._note_old_copy(pod.name, survivor.volume.data, self.world.now)

    def _note_old_copy(self, name, data, until):
        recorded = self.world.store.record.get("flushed", {}).get(name, 0)
        if data and recorded <= position_of(len(data.wal)):
            self._old_copies.append(_OldCopy(name, data.copy(), until))

    # The excuses

    def has_just_been_paused(self, server):
        """ "A pause of its whole machine, or of its whole pod, which stops the agent and its watchdog alike." """
        since = self.world.now - self._paused_at.get(server, -math.inf)
        return server.pod.is_paused or since <= _MOMENT_AFTER_PAUSE

    @_counted
    def excuses_second_writer(self, old, new):
        """A paused primary is judged by what it acknowledges when it wakes."""
        if self._is_deposed(old):
            return "a fast failover"
        return self.has_just_been_paused(old) or self._is_split_by_force() or self._is_cut_off_namesake(old, new)

    @_counted
    def excuses_late_commit(self, commit, successor):
        # "With asynchronous replication, writes that a primary takes just after a pause."
        is_harmless = not commit.replicas or successor.data.has(commit.record)
        if self.has_just_been_paused(commit.server) and is_harmless:
            return True
        if self._is_deposed(commit.server) and successor.data.has(commit.record):
            return "a voter had confirmed it before a fast failover"
        return self._is_split_by_force() or self._is_cut_off_namesake(commit.server, successor)

    def _is_deposed(self, server):
        # "With fast failover, the old primary may still be open after its successor is (…) It acknowledges no
        # synchronous commit that the successor lacks." Its permit is checked as any other's.
        return server.pod.process in self._deposed

    @_counted
    def excuses_opening_after_replacement(self, server):
        """Within that window, it also starts its PostgreSQL again after a crash."""
        return self._is_deposed(server)

    def _is_split_by_force(self):
        # "Without the Lease (…) after a forced promotion, a primary that is cut off takes writes until it sees its
        # successor."
        return not self.world.uses_lease and self._is_forced()

    def _is_cut_off_namesake(self, old, new):
        # "A primary that is cut off from the API server goes on beside a namesake only if it has no replica, or if its
        # replicas can reach neither of those two."
        return old.pod.name == new.pod.name and old.pod is not new.pod and len(self.world.store.record["members"]) == 1

    @_counted
    def excuses_reused_timeline(self, earlier):
        # "If two such promotions take one timeline number…"
        return not self.world.uses_lease and bool(self._forces)

    @_counted
    def excuses_second_cluster(self, system_id):
        # "When every volume is lost". What remembers the cluster then keeps a second from being founded.
        world = self.world
        is_remembered = any(pod.intent.get("systemId") == system_id for pod in world.pods.values())
        return not is_remembered and not any(data.system_id == system_id for data in self.copies())

    @_counted
    def excuses_exit(self, process, error):
        """An agent that cannot record its first intent says so and exits."""
        return not process.api and isinstance(error, OperationalError | OSError)

    @_counted
    def excuses_untrue_record(self, commit, process):
        # "A restore of the API server from a backup (…) One that has restarted since trusts the old record."
        return self._restored_at is not None and commit.at < min(process.started_at, self._restored_at)

    @_counted
    def excuse_for_loss(self, commit, successor):
        if self._is_forced(commit.at):
            return "whatever force overrides"
        # "A restore of the API server from a backup (…) One that has restarted since trusts the old record."
        if self._restored_at and successor.pod.process.started_at >= self._restored_at and self._is_record_old:
            return "the successor's agent has seen only a Lease from a backup"
        if not any(data.has(commit.record) for data in self.copies()) and commit.replicas:
            return "commits of which every copy is gone"
        if not commit.replicas and all(number for number, _ in self._settings):
            # "With `preferred`, commits made while the quorum was lowered to none, if the primary's volume is lost."
            writer = commit.server.pod
            is_with_writer = (
                writer.host in self.world.pods and writer.volume.data and writer.volume.data.has(commit.record)
            )
            return None if is_with_writer else "the quorum was lowered, and the primary's volume has lost it"
        if commit.replicas:
            return self._excuse_by_old_copy(commit)
        return self._excuse_for_asynchronous_loss(commit, successor)

    def copies(self):
        pods = self.world.pods.values()
        return [pod.volume.data for pod in pods if pod.volume.data and not pod.intent.get("reinit")]

    def _excuse_by_old_copy(self, commit):
        # "An old copy of a volume that is newer than the last renewal is noticed only through the other members (…):
        # a replica comes back on such a copy while the primary is away."
        confirmers = {pod.name for pod in commit.record.received_by}
        for copy in self._old_copies:
            if copy.name in confirmers and commit.at <= copy.until and not copy.data.has(commit.record):
                return "a replica that confirmed it came back on a copy that the Lease does not show to be old"
        return None

    def _excuse_for_asynchronous_loss(self, commit, successor):
        # "With asynchronous replication, the last commits before an unplanned failover. PGPOD_FAILOVER_MAX_LAG bounds
        # only the loss that is known: the Lease records the primary's position at each renewal."
        writer = commit.server.pod
        is_with_writer = writer.host in self.world.pods and writer.volume.data and writer.volume.data.has(commit.record)
        if not self.world.uses_lease:
            # Nothing fails over unasked here, and "unknown lag is not zero".
            return None if is_with_writer else "the primary's volume has lost it"
        recorded, is_final = self._recorded.get(commit.record.timeline, (0, False))
        if is_final and is_with_writer:
            return None
        is_within_bound = recorded - position_of(commit.record.index) <= successor.pod.settings.failover_max_lag
        return "the last commits before an unplanned failover" if is_within_bound else None

    @property
    def may_need_force(self):
        """With every member back, a refusal may stand only where WAL or its record was lost, or was overridden."""
        return self.has_lost_volume or self.has_lost_lease or bool(self._forces)
