"""Becoming the primary where there is none to hand over: by a caller's word, or by a failover.

Ask everyone; have those that answer pledge, which detaches them and reserves a timeline; fetch what any of them has
beyond this member; check that nothing is missing; take the Lease; and only then record the intent.
"""

import asyncio
import math
from collections.abc import Callable, Iterable

from agent.cluster.choose import (
    Terms,
    best_donor,
    check_completeness,
    check_witnesses,
    choose,
    is_settled,
    next_timeline,
)
from agent.cluster.context import Cluster
from agent.cluster.operations import Run
from agent.cluster.peers import PollResult
from agent.cluster.pledges import PLEDGE_SECONDS
from agent.cluster.wal_evidence import in_same_cluster
from agent.control.lease import LeaseRecord
from agent.member.state import new_mark
from agent.system import clock, randomness
from agent.system.waiting import poll
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.peer import DataState, ReleaseRequest, Report, VoteRequest
from agent.wire.status import Phase, Role

_SETTLE_SECONDS = 20
_BYSTANDER_SECONDS = 1
_GIVE_WAY_SECONDS = 1.5
_DISK_SECONDS = 3
_PLEDGE_CALL_SECONDS = 2.5
_FETCH_SLICE_SECONDS = 2


async def assume_role(cluster: Cluster, timeline: int, took_over: str | None = None) -> None:
    """The point of no return, unless the disk fails: PostgreSQL is promoted only once the intent is recorded."""
    member = cluster.member
    before = member.intent
    leading = before.leading(timeline, member.settings.name, new_mark())
    member.intend(leading.replace(took_over=took_over or before.took_over))
    if cluster.tenure:
        cluster.tenure.begin()
    else:
        member.guide(writes_until=math.inf, waiting=None)
    member.primary_report = None
    member.guide(upstream=None, primary=None)
    cluster.pledges.end()
    try:
        await member.record_intent()
    except OperationalError:
        if member.started_as is not Role.PRIMARY:
            unled = member.intent.following(None).replace(led_timeline=before.led_timeline, lineage=before.lineage)
            member.intend(unled.replace(took_over=before.took_over))
            raise


class Claim:
    def __init__(
        self,
        cluster: Cluster,
        run: Run,
        *,
        force: bool,
        is_automatic: bool = False,
        on_waiting: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._on_waiting = on_waiting
        self._cluster = cluster
        self._run = run
        self._force = force
        self._is_automatic = is_automatic
        self._id = randomness.hex_id()
        self._asked: dict[str, str] = {}
        self._judged: LeaseRecord | None = None
        self._lost: set[str] = set()
        self._began_at = self._pledged_at = clock.now()

    async def make(self, outcome: PollResult) -> None:
        cluster = self._cluster
        me, answers = cluster.reporter.report_from_memory(), list(outcome.answers.values())
        if cluster.tenure:
            await cluster.tenure.check_claim(answers)
        check_witnesses(me, answers, cluster.peers.silent_candidates(outcome), self._terms(outcome))
        record = cluster.tenure and cluster.tenure.lease.last_record
        pledge = VoteRequest(
            name=me.name,
            address=me.address,
            timeline=next_timeline(me, answers, record.reserved if record else 0),
            claim=self._id,
            force=self._force and not cluster.tenure,
        )
        self._asked = {other.name: cluster.peers.source(other).address for other in in_same_cluster(me, answers)}
        if not self._is_automatic:
            self._run.accept()
        try:
            await self._gather_and_commit(pledge, outcome)
        finally:
            if cluster.member.intent.role is not Role.PRIMARY:
                cluster.pledges.release(self._id)
                release = ReleaseRequest(claim=self._id)
                await asyncio.gather(
                    *(cluster.peers.tell(to, "/peer/v1/release", release) for to in self._asked.values())
                )

    def _terms(self, outcome: PollResult) -> Terms:
        cluster = self._cluster
        settings = cluster.member.settings
        if cluster.tenure:
            record = cluster.tenure.lease.last_record
            return Terms(self._force, True, record, cluster.synchronous.in_force, settings.failover_max_lag)
        # With an operator, or unknown to it as a candidate, a primary can reopen without a word to this member.
        would_be_asked = settings.control_plane == "none" and settings.candidate
        last = cluster.peers.last_reports(outcome.silent if would_be_asked else ())
        farewells = {to: report for to, report in last.items() if report and report.is_final and report.is_terminating}
        farewells = {to: report for to, report in farewells.items() if report.role is Role.PRIMARY}
        return Terms(self._force, synchronous=cluster.synchronous.in_force, farewells=farewells)

    async def _gather_and_commit(self, pledge: VoteRequest, outcome: PollResult) -> None:
        cluster = self._cluster
        me, pledged = await self._gather(pledge, outcome)
        if cluster.tenure:
            # A member whose disk does not work must leave the Lease to one whose disk does.
            await cluster.member.record_intent(_DISK_SECONDS)
            self._run.step("take the Lease")
            await cluster.tenure.take(pledge.timeline, pledged, self._judged)
        else:
            # A former primary may have come back since its farewell. Nothing is awaited from here to the intent.
            self._check(me, pledged, outcome)
        if cluster.pledges.current != pledge or clock.now() - self._pledged_at > PLEDGE_SECONDS * 0.8:
            raise Refusal(Code.BUSY, "the other members' pledges ran out before the promotion began; ask again")
        intent = cluster.member.intent
        if intent.is_fenced or intent.reinit or cluster.member.is_terminating:
            raise Refusal(Code.NOT_READY, "this member was fenced or stopped meanwhile")
        self._run.accept()
        await assume_role(cluster, pledge.timeline)

    def _check(self, me: Report, pledged: list[Report], outcome: PollResult) -> None:
        peers = self._cluster.peers
        lost = {to: "it stopped answering" for name, to in self._asked.items() if name not in _names(pledged)}
        terms = self._terms(outcome)
        self._judged = terms.record
        check_witnesses(me, pledged + _blank(outcome), peers.silent_candidates(outcome) | lost, terms)
        check_completeness(me, pledged + _blank(outcome), terms)

    async def _gather(self, pledge: VoteRequest, outcome: PollResult) -> tuple[Report, list[Report]]:
        """Until this member has all that can be had. The time limit counts from the last sign of progress."""
        member = self._cluster.member
        moved_at = clock.now()
        replayed: dict[str, int] = {}
        replayed_at: dict[str, float] = {}
        seen: set[tuple[str, Phase, tuple[int, int], bool]] = set()
        while True:
            self._run.step("detach")
            me, pledged = await self._pledge_all(pledge)
            # Only what is new counts, so that a member that wavers cannot keep everyone detached.
            if news := {(report.name, report.phase, report.rank, report.is_final) for report in (me, *pledged)} - seen:
                moved_at, seen = clock.now(), seen | news
            for report in (me, *pledged):
                if report.replayed > replayed.get(report.name, -1):
                    replayed[report.name], replayed_at[report.name] = report.replayed, clock.now()
            stalled = clock.now() - moved_at
            is_out_of_time = min(stalled, clock.now() - max(replayed_at.values())) > _SETTLE_SECONDS
            is_stuck = clock.now() - replayed_at[me.name] > _GIVE_WAY_SECONDS and not me.is_final
            if self._is_automatic and is_stuck and stalled > _GIVE_WAY_SECONDS / 3 and not member.guidance.donor:
                self._give_way(me, pledged)
            if (donor := best_donor(me, pledged)) and me.is_standby and stalled < _SETTLE_SECONDS / 4:
                await self._fetch(donor)
            elif member.guidance.donor:
                member.guide(donor=None)
            elif me.is_final and me.is_standby and not self._has_adopted_unentered_timeline(me):
                is_worth_waiting = any(not other.is_final or not other.is_standby for other in _running(pledged))
                try:
                    self._check(me, pledged, outcome)
                except Refusal as refusal:
                    if not is_worth_waiting or is_out_of_time:
                        raise
                    if stalled > _GIVE_WAY_SECONDS:
                        self._on_waiting(str(refusal))
                else:
                    is_ahead = any(not is_settled(me, r) or r.rank > me.rank for r in _running(pledged))
                    if not is_ahead or stalled > _BYSTANDER_SECONDS:
                        return me, pledged
            elif is_out_of_time or member.failure or member.is_terminating:
                raise OperationalError(f"this member has not replayed its own WAL to the end: {member.describe()[1]}")
            await asyncio.sleep(0.01 + min(stalled / 10, 0.2))

    def _give_way(self, me: Report, pledged: list[Report]) -> None:
        """This member's replay stands still, so one whose replay has ended is the better successor."""
        reason = f"the replay of {me.name} stands still"
        if able := [other.name for other in choose(pledged) if other.is_final]:
            raise Refusal(Code.NOT_READY, f"{reason}, so it gives way to {', '.join(able)}")
        self._on_waiting(reason)

    def _has_adopted_unentered_timeline(self, me: Report) -> bool:
        """PostgreSQL would name that timeline as the new one's parent. A restart makes it forget."""
        member = self._cluster.member
        if member.data.newest_history_file() <= me.timeline:
            return False
        if member.postmaster.started_at < self._began_at:
            member.wants_restart = True
            member.changed.notify()
            return True
        return False

    async def _pledge_all(self, pledge: VoteRequest) -> tuple[Report, list[Report]]:
        cluster = self._cluster
        self._pledged_at = clock.now()
        cluster.pledges.grant(pledge)

        async def ask(name: str, address: str) -> Report | Refusal | None:
            if name in self._lost:
                return None
            try:
                report = await cluster.peers.call(address, "/peer/v1/pledge", pledge, Report, _PLEDGE_CALL_SECONDS)
            except Refusal as refusal:
                if refusal.code is not Code.NOT_READY:
                    return refusal
                self._lost.add(name)
                return None
            except OperationalError:
                self._lost.add(name)
                return None
            return report

        replies = await asyncio.gather(*(ask(name, address) for name, address in self._asked.items()))
        for refusal in (reply for reply in replies if isinstance(reply, Refusal)):
            raise refusal
        return await cluster.reporter.report(), [reply for reply in replies if isinstance(reply, Report)]

    async def _fetch(self, donor: Report) -> None:
        member = self._cluster.member
        self._run.step(f"fetch from {donor.name}")
        member.guide(donor=self._cluster.peers.source(donor))

        async def has_it() -> bool:
            sample = await member.observer.refresh()
            return sample is not None and (member.observer.timeline, sample.replayed) >= (
                donor.timeline,
                donor.replayed,
            )

        if await poll(has_it, _FETCH_SLICE_SECONDS):
            member.guide(donor=None)


def _names(reports: Iterable[Report]) -> set[str]:
    return {report.name for report in reports}


def _blank(outcome: PollResult) -> list[Report]:
    return [report for report in outcome.answers.values() if report.holding is not DataState.USABLE]


def _running(reports: Iterable[Report]) -> list[Report]:
    """Those that will soon be at the end of their WAL, and able to share it."""
    resting = (Phase.FENCED, Phase.STOPPING, Phase.FAILED, Phase.DISK_FULL)
    return [report for report in reports if report.phase not in resting and not report.is_fenced]
