"""With the Lease and without the role: found the cluster, open again, or succeed a primary that is gone."""

import logging
import math

from agent.cluster.choose import choose
from agent.cluster.claim import Claim
from agent.cluster.context import Cluster
from agent.cluster.following import Following
from agent.cluster.opening import why_namesake_may_write, why_not_found, why_not_reopen
from agent.cluster.operations import Result, Run
from agent.cluster.peers import PollResult
from agent.cluster.promotion import until_primary
from agent.cluster.reopening import step_down_if_wal_is_lost
from agent.cluster.settling import settle_forgotten_handover
from agent.cluster.tenure import Tenure
from agent.cluster.wal_evidence import in_same_cluster, unheard_replicas
from agent.control.interfaces import StoreError
from agent.control.kubernetes.pods import CLUSTER_LABEL
from agent.control.lease import Conflict, LeaseRecord, ObservedLease
from agent.member.watch import Watch
from agent.system import clock, randomness
from agent.system.waiting import PeriodicTask
from agent.wire.errors import Code, Refusal
from agent.wire.peer import DataState, Report
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5
_ASK_SECONDS = 0.5
_PREFERENCE_SECONDS = 2
_FAILED_STARTS_THAT_DISQUALIFY = 4
_LEASE_PERIODS_INELIGIBLE_AFTER_RESIGNING = 2
_HELD = "the Lease is missing or another's, and counts as held for one duration"
_NAMESAKE = (
    "another run of this member holds the Lease, and is waited for until the Lease runs out; "
    "if this lasts, two agents run under one name on copies of one volume, so stop this one"
)


class Election:
    def __init__(self, cluster: Cluster, tenure: Tenure, following: Following, watch: Watch) -> None:
        self._cluster = cluster
        self._tenure = tenure
        self._following = following
        self._watch = watch
        self._free_since: tuple[object, float] = (None, 0)
        self._sits_out_until = self._closed_until = 0.0
        self.task = PeriodicTask("the election", self._decide, tenure.lease.duration / 4, longest_retry=2)
        cluster.member.changed.on_difference(self._circumstances, self.task.wake)

    def _circumstances(self) -> object:
        cluster, tenure = self._cluster, self._tenure
        member, seen = cluster.member, tenure.lease.seen
        return (
            (member.intent.role, member.intent.handover, member.failed_starts, member.observer.sample is None),
            (member.observer.is_wal_end_due, [report.wal_end == 0 for report in cluster.peers.live_reports()]),
            (seen and (seen.holder, seen.version is None), tenure.lease.error, tenure.pods.by_name),
            (tenure.ignores_silence, len(cluster.peers.live())),
        )

    def _wait(self, reason: str, phase: Phase = Phase.WAITING_FOR_PEERS) -> float:
        member = self._cluster.member
        if member.intent.role is Role.REPLICA and member.guidance.may_start:
            self._following.leaderless_reason = reason
            self._following.review()
        else:
            member.wait_for(phase, reason)
        return _RETRY_SECONDS

    async def _decide(self) -> float | None:
        cluster, tenure = self._cluster, self._tenure
        member, lease = cluster.member, tenure.lease
        if member.intent.role is None and member.data.is_standby():
            member.intend(member.intent.following(None))
        if member.intent.role is Role.REPLICA:
            member.guide(may_start=True)
        if member.intent.wants_writes and member.has_consent:
            self._resign_if_unfit()
            return None
        seen, pods = lease.seen, tenure.pods.by_name
        if not seen or pods is None or lease.error:
            why = lease.error or tenure.pods.error or "no answer has come yet"
            return self._wait(f"waiting for the Kubernetes API: {why}", Phase.WAITING_FOR_CONTROL_PLANE)
        if obstacle := self._obstacle(seen):
            return self._wait(obstacle, Phase.FAILED)
        self._following.system_id_on_record = seen.record.system_id if seen.record else None
        member.guide(may_start=True)
        running = cluster.operations.changing_roles
        if member.is_terminating or (running and (running.kind != "promote" or member.intent.role is Role.REPLICA)):
            return _RETRY_SECONDS
        try:
            return await self._act(seen)
        except (StoreError, Conflict):
            return _RETRY_SECONDS / 2

    def _obstacle(self, seen: ObservedLease) -> str | None:
        member, lease = self._cluster.member, self._tenure.lease
        settings, own_id = member.settings, member.observer.system_id
        if settings.name not in (self._tenure.pods.by_name or {}):
            label = f"{CLUSTER_LABEL}={settings.cluster}"
            return f"no Pod named {settings.name} has the label {label}; add it, or correct PGPOD_NAME"
        if seen.is_unreadable:
            return "the Lease holds a record that this release cannot read; run the release that wrote it"
        if own_id and seen.record and seen.record.system_id not in (None, own_id) and not member.intent.reinit:
            return (
                f"PGDATA holds cluster {own_id} and the Lease records {seen.record.system_id}; run `pgpod reinit` "
                f"to clone that cluster, or, if it is gone for good, `{lease.delete_command}`"
            )
        return None

    async def _act(self, seen: ObservedLease) -> float | None:
        cluster = self._cluster
        member = cluster.member
        if member.intent.handover:
            await settle_forgotten_handover(cluster)
            return _RETRY_SECONDS if member.intent.handover else 0
        holding = cluster.reporter.report_from_memory().holding
        if holding is DataState.EMPTY:
            return await self._consider_founding(seen)
        if member.intent.role is Role.REPLICA:
            return await self._consider_failover()
        if self._tenure.is_in_office and self._tenure.lease.is_mine:
            return _RETRY_SECONDS
        return await self._consider_opening(seen)

    async def _ask_all_pods(self) -> PollResult:
        """A Pod that has not given its address yet is silent too."""
        cluster = self._cluster
        outcome = await cluster.peers.ask()
        pods = self._tenure.pods.by_name or {}
        heard = {cluster.member.settings.name, *outcome.answers}
        outcome.silent = {
            name: outcome.silent.get(pod.address or "", f"the Pod {name} has not started")
            for name, pod in pods.items()
            if name not in heard
        }
        self._following.review()
        return outcome

    async def _consider_founding(self, seen: ObservedLease) -> float | None:
        cluster, tenure = self._cluster, self._tenure
        member, lease = cluster.member, tenure.lease
        recorded = seen.record.system_id if seen.record else None
        if recorded and member.intent.role is not Role.REPLICA:
            member.intend(member.intent.following(None))
        if member.guidance.primary:
            return None
        outcome = await self._ask_all_pods()
        me = cluster.reporter.report_from_memory()
        if recorded:
            is_lost = not outcome.silent and all(other.holding is DataState.EMPTY for other in outcome.answers.values())
            return self._wait(
                f"every member is empty, but the Lease records cluster {recorded}; bring its volumes back, "
                f"or run `{lease.delete_command}` to found a new one"
                if is_lost
                else "this member is empty, and waits for a primary to clone"
            )
        if seen.version and not lease.is_mine and lease.seconds_until_free():
            return self._wait(f"{seen.holder} holds the Lease, and founds the cluster")
        if reason := why_not_found(me, outcome.answers.values(), outcome.silent):
            return self._wait(reason)
        if not member.settings.candidate:
            return self._wait("this member is no candidate, and waits for another to found the cluster")
        if member.intent.is_fenced:
            return _RETRY_SECONDS
        if not member.guidance.primary and me.holding is DataState.EMPTY:
            member.intend(member.intent.replace(role=Role.PRIMARY, upstream=None))
            try:
                await tenure.open(seen.version, None)
                tenure.begin()
            finally:
                if not tenure.is_in_office:
                    member.intend(member.intent.following(None))
        return _RETRY_SECONDS

    async def _consider_opening(self, seen: ObservedLease) -> float | None:
        cluster, tenure = self._cluster, self._tenure
        member, lease = cluster.member, tenure.lease
        was_mine = seen.record is not None and seen.record.leader == lease.identity
        if seen.record and not was_mine and seen.record.system_id:
            member.intend(member.intent.following(None))
            return 0
        if not lease.is_mine and (left := lease.seconds_until_free()):
            self._wait(_NAMESAKE if lease.is_a_namesakes else _HELD)
            return min(left, _RETRY_SECONDS)
        if not lease.is_mine:
            await tenure.check_promises()
        if was_mine:
            outcome = await cluster.peers.ask(timeout=_ASK_SECONDS)
            self._following.review()
        else:
            outcome = await self._ask_all_pods()
        silent = {} if was_mine or tenure.ignores_silence else outcome.silent
        # One that also intends to be the primary steps down when it sees whose the Lease is.
        answers = [other for other in outcome.answers.values() if other.may_write or not was_mine or other.is_standby]
        if member.intent.role is Role.REPLICA or step_down_if_wal_is_lost(cluster, outcome.answers.values()):
            return 0
        me = cluster.reporter.report_from_memory()
        unheard = [] if tenure.ignores_silence else self._unheard_replicas(me, outcome, seen.record)
        reason = why_namesake_may_write(me, outcome.answers.values()) or why_not_reopen(me, answers, silent, unheard)
        if reason:
            return self._wait(reason)
        member.intend(member.intent.replace(role=Role.PRIMARY, upstream=None))
        return await self._take_lease_back(seen, outcome)

    async def _take_lease_back(self, seen: ObservedLease, outcome: PollResult) -> float | None:
        member, tenure = self._cluster.member, self._tenure
        lease, others = tenure.lease, set(seen.record.members if seen.record else ()) - {member.settings.name}
        # The other run may be going on by the members' promises. They give it no more once they see this write.
        must_outwait_promises = lease.is_a_namesakes and others and not others & outcome.answers.keys()
        try:
            await tenure.open(seen.version, seen.record)
        finally:
            if must_outwait_promises:
                self._closed_until = clock.now() + seen.duration
        if clock.now() < self._closed_until:
            return self._wait("no other member answers, so their promises to an earlier run of this one must run out")
        if member.intent.role is Role.PRIMARY:
            tenure.begin()
        return None

    def _unheard_replicas(self, me: Report, outcome: PollResult, record: LeaseRecord | None) -> list[str]:
        # A final position that this member has reached, or this run's own memory, shows that nothing is missing.
        was_last_primary = me.has_led and (not record or record.lock_id == me.lock_id)
        has_final_position = record and record.is_final and record.leader == self._tenure.lease.identity
        if (was_last_primary or has_final_position) and not me.is_wal_reset:
            return []
        replicas = record.members if record else tuple(self._tenure.pods.by_name or ())
        synchronous = max(record.synchronous if record else 0, min(self._cluster.synchronous.in_force, 1))
        return unheard_replicas(me, outcome.answers.values(), replicas, synchronous)

    def _why_unable_to_serve(self) -> str | None:
        """Never a full disk, since the replicas' would fill the same way."""
        member, watch, duration = self._cluster.member, self._watch, self._tenure.lease.duration
        if member.is_disk_full:
            return None
        if clock.now() - (watch.unresponsive_since or math.inf) > duration:
            return "PostgreSQL hangs"
        if watch.progress.stall and clock.now() - (watch.progress.hang_since or math.inf) > duration:
            return watch.progress.stall.reason
        # A server that came up after those failures, and is being restarted on purpose, has recovered.
        has_recovered = member.postmaster.is_ready or (member.postmaster.is_stopping and member.postmaster.was_ready)
        if member.failed_starts >= _FAILED_STARTS_THAT_DISQUALIFY and not (has_recovered and member.postmaster.process):
            return f"PostgreSQL keeps crashing, or cannot be started ({member.failure or 'see its log'})"
        return None

    def _resign_if_unfit(self) -> None:
        cluster, tenure = self._cluster, self._tenure
        if cluster.member.settings.failover != "automatic" or not (reason := self._why_unable_to_serve()):
            return
        record = tenure.lease.last_record
        others = in_same_cluster(cluster.reporter.report_from_memory(), cluster.peers.live_reports())
        if record and choose(others, record.members) and not tenure.lease.error:
            log.error("giving up the role, since %s", reason)
            self._sits_out_until = clock.now() + tenure.lease.duration * _LEASE_PERIODS_INELIGIBLE_AFTER_RESIGNING
            tenure.resign()

    async def _consider_failover(self) -> float | None:
        cluster, lease = self._cluster, self._tenure.lease
        member = cluster.member
        if not lease.seconds_until_free():
            # The watch may be what failed.
            await lease.read()
        if left := lease.seconds_until_free():
            self._following.leaderless_reason = None
            return left + 0.002
        if member.settings.failover != "automatic":
            return self._wait("the Lease is free and PGPOD_FAILOVER is manual; run `pgpod promote` on one member")
        assert lease.seen
        if self._free_since[0] != lease.seen.since:
            self._free_since = lease.seen.since, clock.now()
        outcome = await cluster.peers.ask(timeout=_ASK_SECONDS if self._is_early() else 2)
        if rival := next((other for other in outcome.answers.values() if other.may_write), None):
            return self._wait(f"the Lease has run out, but {rival.name} is still the primary")
        if reason := self._why_not_contend(outcome):
            return self._wait(reason) / 2
        run = cluster.operations.start("failover", lambda run: self._fail_over(outcome, run), changes_roles=True)
        await run.changed.until(lambda: run.is_over, None)
        if not (error := run.operation.error):
            return 0
        if error.code == Code.BUSY:
            return randomness.uniform(0.02, 0.3)
        return self._wait(f"no automatic failover: {error.message}") * randomness.uniform(2, 4)

    def _is_early(self) -> bool:
        return clock.now() - self._free_since[1] < _PREFERENCE_SECONDS

    def _why_not_contend(self, outcome: PollResult) -> str | None:
        cluster, tenure = self._cluster, self._tenure
        me, record = cluster.reporter.report_from_memory(), tenure.lease.last_record
        staying = [
            report
            for report in (me, *in_same_cluster(me, outcome.answers.values()))
            if not tenure.is_leaving(report.name)
        ]
        ranked = choose(staying, record.members if record else None)
        ranked.sort(key=lambda report: not record or report.address != record.successor)
        if me not in ranked or clock.now() < self._sits_out_until:
            advice = "" if ranked else "; no other can either, so bring the last primary back, or run `pgpod promote`"
            return f"the Lease is free, and this member cannot take it unasked{advice}"
        if ranked[0] != me and self._is_early():
            return f"the Lease is free, and {ranked[0].name} is first in line"
        return None

    async def _fail_over(self, outcome: PollResult, run: Run) -> Result:
        member = self._cluster.member
        if member.intent.role is not Role.REPLICA:
            raise Refusal(Code.BUSY, "this member was promoted meanwhile")

        def on_waiting(reason: str) -> None:
            self._wait(f"no automatic failover yet: {reason}")

        await Claim(self._cluster, run, force=False, is_automatic=True, on_waiting=on_waiting).make(outcome)
        run.step("promote")
        await until_primary(member)
        return {"primary": member.settings.own_address, "timeLineID": member.observer.timeline}
