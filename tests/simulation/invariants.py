"""What must hold at every moment, judged from outside the agent: by PostgreSQL, the store, the disk and the network.

Nothing here makes an exception. The limits that the manual states are all in `limits.py`.
"""

import math
import traceback
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

import orjson

from agent.client import FORWARDED_HEADER
from tests.simulation.fast_votes import FastVotes
from tests.simulation.volume import position_of

_STATUS_SECONDS = 1.1
_VOTE_SECONDS = 10


@dataclass(eq=False)
class Commit:
    """One that a client was told had succeeded."""

    record: object
    server: object
    at: float
    replicas: int
    """How many had to confirm it."""

    def __str__(self):
        record = self.record
        return f"the commit that {self.server.pod} acknowledged at {self.at:.3f} ({record.timeline}:{record.index})"


@dataclass
class Promise:
    """Not to contend for the Lease, nor to vote for a contender."""

    process: object
    asked_at: float
    until: float


@dataclass
class _Run:
    """What has passed between one run of an agent and the world."""

    permitted_until: float = 0
    renewed_at: float = 0
    record: dict | None = None
    recorded_members: frozenset | None = None
    confirmed_at: dict = field(default_factory=dict)
    heard_from: set = field(default_factory=set)
    has_opened: bool = False
    was_told_to_lead: bool = False
    handover: tuple | None = None
    """The ID of one that was offered to it, and the last record of the primary that offered it."""


class Invariants:
    def __init__(self, world):
        self._world, self._limits = world, world.limits
        self.commits = []
        self.last_commit = None
        self.opened_at = {}
        self._system_id = self._last_opened = None
        self._timelines = {}
        self._runs = defaultdict(_Run)
        self._promises = {}
        self._fast_votes = FastVotes(world)
        self._lease_written_at = -math.inf
        self._arrivals = {}
        self._fenced, self._keys = set(), set()
        self._unfences = defaultdict(list)
        """One that overlaps a fence may rightly come after it."""
        self._may_discard = set()
        self._paused_at = self._resume = None

    def _fail(self, invariant, words):
        self._world.fail(invariant, words)

    def _note_check(self, words):
        self._world.count("check", words)

    # PostgreSQL

    def on_launch(self, pod):
        if pod.server and pod.server.is_alive:
            self._fail("one server", f"{pod} starts a second PostgreSQL")
        if pod in self._fenced:
            self._fail("a fence holds", f"{pod} starts PostgreSQL after it acknowledged a fence")
        if pod.volume.data.damage == "a rewind was cut short":
            self._fail("whole data", f"{pod} starts PostgreSQL, although {pod.volume.data.damage}")

    def on_new_timeline(self, server):
        self._note_check("no timeline number twice: a promotion")
        self._check_pause(server.pod)
        earlier = self._timelines.setdefault((server.data.system_id, server.timeline), server)
        if earlier is not server and not self._limits.excuses_reused_timeline(earlier):
            words = f"{server.pod} begins timeline {server.timeline}, as {earlier.pod} did before"
            self._fail("no timeline number twice", words)

    def _check_pause(self, pod):
        """An election that had its votes before the pause may still end in a promotion."""
        promotion = pod.intent.get("promotion") or {}
        if self._paused_at and promotion.get("kind") == "failover" and not self._limits.has_lost_volume:
            began = datetime.fromisoformat(promotion["time"]).timestamp() - pod.clock["wall_offset"]
            if began > self._paused_at + _VOTE_SECONDS:
                self._fail("a pause holds", f"{pod} fails over, although every member was told of a pause")

    def on_opening(self, server):
        pod, data = server.pod, server.data
        if self._limits.excuses_opening_after_replacement(server):
            self._check_permission(server)
            self.opened_at[server] = -math.inf
            return
        for other in self._world.writers:
            if other is not pod and not self._limits.excuses_second_writer(other.server, server):
                self._fail("one writer", f"{pod} opens while {other} is writable")
        if self._system_id not in (None, data.system_id):
            if not self._limits.excuses_second_cluster(self._system_id):
                self._fail("one system ID", f"{pod} opens cluster {data.system_id} after cluster {self._system_id}")
            self.commits.clear()
        if self._last_opened and self._last_opened.pod is not pod:
            old_agent = "runs" if self._last_opened.pod.process else "is gone"
            self._note_check(f"one writer: another opens, and the last primary's agent {old_agent}")
        self._check_permission(server)
        self._check_asked_first(server)
        self._check_handover(server)
        self.check_nothing_is_lost(server)
        self.check_data_is_whole(pod)
        self._system_id, self._last_opened = data.system_id, server
        self.opened_at[server] = self._world.now
        run = self._runs[pod.process]
        run.has_opened, run.handover = True, None
        self._limits.note_opening(pod)

    def on_acknowledgement(self, server, record, replicas):
        commit = Commit(record, server, self._world.now, replicas)
        if server is not self._last_opened and not self._limits.excuses_late_commit(commit, self._last_opened):
            self._fail("one writer", f"{server.pod} acknowledges a commit after {self._last_opened.pod} has opened")
        self._check_permission(server)
        wanted = self._limits.fewest_replicas
        copies = len({pod.name for pod in record.received_by})
        if copies < max(wanted, replicas):
            self._fail("commits are replicated", f"{commit} has reached {copies} replicas, not {max(wanted, replicas)}")
        self.commits.append(commit)
        self.last_commit = commit
        self._check_record(server.pod.process)
        self._limits.note_commit()

    def _check_permission(self, server):
        pod, world = server.pod, self._world
        if not world.uses_lease or self._limits.has_just_been_paused(server):
            return
        permitted_until, deadline = self._runs[pod.process].permitted_until, pod.process.host.watchdog.deadline
        if world.now > self._runs[pod.process].renewed_at + world.shape.lease_duration:
            self._note_check("writable implies permitted: by promises alone")
        if world.now > permitted_until:
            self._fail("writable implies permitted", f"{pod} is writable with neither the Lease nor all promises")
        elif deadline is None or deadline > max(permitted_until, world.now + 0.05):
            self._fail("writable implies permitted", f"{pod} is writable, and its watchdog would not stop it in time")

    def _check_asked_first(self, server):
        pod, world = server.pod, self._world
        run, intent = self._runs[pod.process], pod.intent
        if intent.get("role") != "primary" or intent.get("isFenced"):
            self._fail("writable implies permitted", f"{pod} opens, although the intent on its disk is {intent}")
        if world.uses_lease or run.has_opened or run.was_told_to_lead:
            return
        self._note_check("writable implies permitted: a former primary opens without the Lease")
        if world.shape.control_plane == "operator":
            if not pod.process.was_named:
                self._fail("writable implies permitted", f"{pod} opens, although the operator has not named it")
            return
        known = pod.volume.read_json("members.json").get("members", ())
        candidates = {member["name"] for member in known if member["isCandidate"]}
        if unheard := candidates - run.heard_from:
            self._note_check("writable implies permitted: it opens on a witness's word")
        if 2 * len(unheard) > len(candidates):
            self._fail("writable implies permitted", f"{pod} opens with no answer from {sorted(unheard)}")

    def _check_handover(self, server):
        handover = self._runs[server.pod.process].handover
        if handover and server.is_promoting and server.pod.intent.get("tookOver") == handover[0]:
            self._note_check("planned changes lose nothing: a handover")
            if not server.data.has(handover[1]):
                self._fail("planned changes lose nothing", f"{server.pod} lacks its predecessor's last record")

    def check_nothing_is_lost(self, server):
        last = self.last_commit
        if last and last.server is not server and any(not data.has(last.record) for data in self._limits.copies()):
            self._note_check(f"no loss: a member lacks the last {'' if last.replicas else 'a'}synchronous commit")
        lost = [commit for commit in self.commits if not server.data.has(commit.record)]
        for commit in lost:
            if excuse := self._limits.excuse_for_loss(commit, server):
                self.commits.remove(commit)
                if commit is lost[-1]:
                    self._world.tell(f"{server.pod} lacks {len(lost)} commits, within a stated limit: {excuse}")
            elif commit.replicas:
                self._fail("no synchronous commit is lost", f"{server.pod} lacks {commit}")
            else:
                end = position_of(commit.record.index + 1)
                self._fail("loss is within the bound", f"{server.pod} lacks {commit}, which ends at {end}")

    def check_data_is_whole(self, pod):
        if damage := pod.volume.data.damage:
            self._fail("whole data", f"{pod} serves, although {damage}")

    # The data directory

    def on_data_change(self, pod):
        if pod.server and pod.server.is_alive:
            self._fail("data is never destroyed", f"{pod} changes its data under a running server")

    def on_move_in(self, pod):
        if pod.volume.data:
            self._fail("data is never destroyed", f"{pod} moves new data over its old")

    def on_rewind(self, pod):
        self._note_check("data is never destroyed: a rewind")
        if pod.volume.data.wal[-1] not in pod.volume.saved_wal:
            self._fail("data is never destroyed", f"{pod} rewinds WAL that it has not saved")

    def on_discard(self, pod):
        if pod.name not in self._may_discard:
            self._fail("data is never destroyed", f"{pod} deletes data, which nobody asked for")

    def on_volume_replaced(self, pod):
        self._fenced.discard(pod)

    # The Lease

    def on_lease_write_sent(self, process, write):
        if write.holder and not self._runs[process].handover:
            self._check_promise(process.pod, "contends for the Lease")

    def on_lease_write(self, process, before, lease):
        world, run = self._world, self._runs[process]
        record = orjson.loads(lease.record)
        self._lease_written_at = world.now
        self._limits.note_record(process, record)
        self._fast_votes.on_lease_write(process, before)
        if lease.holder:
            run.renewed_at, run.record = world.now, record
            self._check_record(process)
            run.recorded_members = frozenset(record["members"]) - {process.pod.name}
            # With no other member on record, nobody may take over, and nobody has to promise not to.
            run.permitted_until = world.now + lease.duration if run.recorded_members else math.inf
        else:
            run.permitted_until = 0
            if process.is_alive and process.pod.is_writable:
                self._fail("writable implies permitted", f"{process.pod} releases the Lease while it is writable")

    def _check_record(self, process):
        """A successor relies on it that every acknowledged commit is on `synchronous` + 1 of the `members`."""
        record, commit = self._runs[process].record, self.last_commit
        if record and record["synchronous"] and commit and commit.server.pod.process is process:
            holders = {commit.server.pod.name, *(pod.name for pod in commit.record.received_by)}
            is_untrue = len(holders & set(record["members"])) <= record["synchronous"]
            if is_untrue and not self._limits.excuses_untrue_record(commit, process):
                self._fail("the Lease's record is true", f"{commit} is only on {sorted(holders)}, against {record}")

    def _check_promise(self, pod, deed):
        promise, now = self._promises.get(pod), self._world.now
        if promise and self._lease_written_at < promise.asked_at:
            has_restarted = " and restarted" if promise.process is not pod.process else ""
            self._note_check(f"a promise is kept: one that has promised{has_restarted} contends or votes")
        if promise and now < promise.until and self._lease_written_at < promise.asked_at:
            self._fail("a promise is kept", f"{pod} {deed} {promise.until - now:.1f}s before its promise runs out")

    def _note_promise(self, pod, message):
        seconds, holder = orjson.loads(message.body)["seconds"], self._runs[message.sender]
        stored = self._world.store.lease
        run = self._runs[pod.process]
        # A restore of the API server may bring back a record that this member wrote, and has since seen replaced.
        is_last_writer = run.renewed_at == self._lease_written_at
        if stored and stored.holder and is_last_writer and run.record == self._world.store.record:
            self._fail("a promise is kept", f"{pod} promises not to contend for the Lease, which it has just taken")
        if holder.permitted_until and self._world.store.record.get("lockId") in (None, _lock_id(message.sender)):
            self._promises[pod] = Promise(pod.process, message.sent_at, message.sent_at + seconds / pod.clock["rate"])
        holder.confirmed_at[pod.name] = max(message.sent_at, holder.confirmed_at.get(pod.name, 0))
        if holder.recorded_members:
            oldest = min(holder.confirmed_at.get(name, -math.inf) for name in holder.recorded_members)
            holder.permitted_until = max(holder.permitted_until, oldest + seconds)

    # The API

    def on_request(self, process, request, message):
        pod, run, now = process.pod, self._runs[process], self._world.now
        key = request.headers.get("Idempotency-Key")
        self._arrivals[request] = now, key is not None and (pod.name, key) in self._keys
        self._keys.add((pod.name, key))
        body = orjson.loads(request.body) if request.method == "POST" and not message else {}
        if body.get("forward") and body.get("member", pod.name) != pod.name:
            return
        if request.path == "/cluster/resume":
            self._paused_at, self._resume = None, request
        elif request.path == "/pg/unfence":
            self._fenced.discard(pod)
            self._unfences[pod].append((request, process))
        elif request.path == "/pg/promote":
            run.was_told_to_lead = True
            if orjson.loads(request.body).get("force"):
                self._limits.note_force(pod, request)
        elif request.path == "/peer/v1/take-over":
            run.was_told_to_lead, run.handover = True, (orjson.loads(request.body)["id"], message.last_record)
        elif request.path == "/pg/reinit" and orjson.loads(request.body).get("discard"):
            self._may_discard.add(pod.name)
        elif message:
            run.heard_from.add(message.sender.pod.name)

    def on_reply(self, process, request, message, reply):
        pod, path = process.pod, request.path
        arrived_at, is_repeat = self._arrivals.pop(request)
        request.answered_at = self._world.now
        is_own_status = path == "/pg/status" and "member" not in request.query
        if message and reply.status == 200:
            self._runs[message.sender].heard_from.add(pod.name)
        if path == "/peer/v1/confirm" and reply.status == 200:
            self._note_promise(pod, message)
        elif path == "/peer/v1/pledge" and reply.status == 200:
            self._check_promise(pod, "votes")
        elif path == "/peer/v1/detach" and reply.status == 200:
            self._check_promise(pod, "votes")
            self._fast_votes.on_grant(pod, request)
        elif path == "/pg/fence" and reply.status == 200 and not is_repeat and FORWARDED_HEADER not in reply.headers:
            self._note_fence(pod, arrived_at)
        elif path == "/cluster/pause" and reply.status == 200 and not is_repeat:
            result = reply.body["result"]
            is_after_resume = not self._resume or self._resume.answered_at < arrived_at
            if is_after_resume and not result["unreachable"] and not result["until"]:
                self._note_check("a pause holds")
                self._paused_at = self._world.now
        elif path == "/pg/promote" and reply.status == 409:
            self._limits.note_refusal(request)
        elif is_own_status and self._world.now - max(arrived_at, process.resumed_at) > _STATUS_SECONDS:
            self._fail("the API answers", f"the status of {pod} took {self._world.now - arrived_at:.1f}s")

    def _note_fence(self, pod, asked_at):
        for unfence, process in self._unfences[pod]:
            if process is pod.process and unfence.answered_at >= asked_at:
                return
        self._fenced.add(pod)
        self._note_check("a fence holds")
        if pod.server and pod.server.is_alive:
            self._fail("a fence holds", f"{pod} acknowledges a fence while PostgreSQL runs")

    def on_agent_failure(self, process, error):
        if not self._limits.excuses_exit(process, error):
            self.on_bug(process.pod.host, "".join(traceback.format_exception(error)))

    def on_bug(self, who, words):
        self._fail("no internal error", f"in {who}: {words}")


def _lock_id(process):
    return process.host.state.lock_id
