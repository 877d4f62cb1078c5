"""Becoming the primary where there is none to hand over: by a caller's word, or by a failover.

1. Have every member that answers vote, which detaches it and reserves a timeline number.
2. Fetch whatever WAL a voter has beyond this member's, and check that nothing that was acknowledged is missing.
3. Acquire the role from the control plane, and only then record the intent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from agent.cluster.control.plane import ControlPlane
from agent.cluster.ledger import Ledger
from agent.cluster.operations.election import Election
from agent.cluster.operations.runner import OperationRun
from agent.cluster.peers.registry import PeerRegistry, PollResult
from agent.cluster.peers.reports import ReportBuilder
from agent.member.member import Member
from agent.rules import history, successor, timings
from agent.rules.divergence import in_same_cluster
from agent.rules.intent import Promotion
from agent.rules.successor import Terms
from agent.system import clock, randomness
from agent.system.waiting import poll
from agent.wire.base import rfc3339
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.peer import DataState, ReleaseRequest, Report, VoteRequest
from agent.wire.status import Phase, Role

_VOTE_CALL_SECONDS = 2.5
# Votes are renewed between fetches.
_FETCH_SECONDS = 2


class _Progress:
    """Times how long the members have stood still. Only a state not seen before counts as progress, so that a member
    that flaps between two cannot keep everyone detached."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, Phase, tuple[int, int], bool]] = set()
        self._changed_at = clock.now()
        self._replayed: dict[str, tuple[int, float]] = {}

    def note(self, reports: Iterable[Report]) -> None:
        for report in reports:
            if (state := (report.name, report.phase, report.rank, report.is_final)) not in self._seen:
                self._seen.add(state)
                self._changed_at = clock.now()
            if report.replayed > self._replayed.get(report.name, (-1, 0))[0]:
                self._replayed[report.name] = report.replayed, clock.now()

    @property
    def seconds_stalled(self) -> float:
        return clock.now() - self._changed_at

    def seconds_since_replay(self, name: str) -> float:
        return clock.now() - self._replayed[name][1]

    @property
    def is_out_of_time(self) -> bool:
        return min(self.seconds_stalled, *map(self.seconds_since_replay, self._replayed)) > timings.CANDIDACY_STALL


class Candidacy:
    """One attempt. `polled` is the poll that it begins from."""

    def __init__(
        self,
        member: Member,
        control: ControlPlane,
        peers: PeerRegistry,
        reports: ReportBuilder,
        ledger: Ledger,
        run: OperationRun,
        polled: PollResult,
        election: Election,
        *,
        force: bool,
        is_automatic: bool,
        on_waiting: Callable[[str], None],
    ) -> None:
        self._member = member
        self._control = control
        self._peers = peers
        self._reports = reports
        self._ledger = ledger
        self._run = run
        self._polled = polled
        self._election = election
        self._force = force
        self._is_automatic = is_automatic
        self._on_waiting = on_waiting
        self._id = randomness.hex_id()
        self._addresses: dict[str, str] = {}
        """Of the members that are asked to vote, by name."""
        self._lost: set[str] = set()
        """Those that failed to vote once. They are not waited for again."""
        self._began_at = self._votes_asked_at = clock.now()

    async def run(self, assume_role: Callable[[int, Promotion], Awaitable[None]]) -> None:
        member, peers = self._member, self._peers
        me, answers = self._reports.from_memory(), list(self._polled.answers.values())
        await self._election.check_candidacy(answers)
        terms = self._terms(me)
        successor.check_witnesses(me, answers, peers.unreachable_candidates(self._polled), terms)
        request = VoteRequest(
            name=me.name,
            address=me.address,
            timeline=successor.next_timeline(me, answers, self._control.view().reserved_timeline),
            claim=self._id,
            force=successor.may_depose_primary(terms),
        )
        self._addresses = {other.name: peers.source(other).address for other in in_same_cluster(me, answers)}
        # A failover that is refused leaves no trace among the operations, since it is tried again every second or two.
        if not self._is_automatic:
            self._run.accept()
        try:
            me, voters, terms = await self._gather_wal(request)
            if self._is_automatic and any(report.is_paused for report in (me, *voters)):
                raise Refusal(Code.NOT_READY, "the cluster was paused meanwhile")
            names = [me.name, *(voter.name for voter in voters)]
            await self._election.acquire(request.timeline, names, terms.record, self._run.step)
            successor.check_still_elected(
                member.intent,
                has_own_vote=self._ledger.vote == request,
                seconds_since_votes=clock.now() - self._votes_asked_at,
                is_terminating=member.shutdown.has_begun,
            )
            self._run.accept()
            now = rfc3339(clock.wall_time())
            promotion = history.of_election(now, me, voters, terms, is_automatic=self._is_automatic)
            await assume_role(request.timeline, self._election.describe(promotion))
        finally:
            if member.intent.role is not Role.PRIMARY:
                await self._release_votes()

    async def _release_votes(self) -> None:
        self._ledger.release_vote(self._id)
        release = ReleaseRequest(claim=self._id)
        await asyncio.gather(*(self._peers.tell(to, "/peer/v1/release", release) for to in self._addresses.values()))

    def _terms(self, me: Report) -> Terms:
        return successor.terms_for(
            self._control.view(),
            me,
            self._peers.last_reports(self._polled.unreachable),
            force=self._force,
            synchronous=self._member.sync_standbys.last_in_force,
            max_lag=self._member.settings.failover_max_lag,
        )

    def _check(self, me: Report, voters: list[Report]) -> Terms:
        """Returns the terms that this member meets. Raises `Refusal`."""
        names, terms = {voter.name for voter in voters}, self._terms(me)
        lost = {to: "it stopped answering" for name, to in self._addresses.items() if name not in names}
        heard = voters + [other for other in self._polled.answers.values() if other.holding is not DataState.USABLE]
        successor.check_witnesses(me, heard, self._peers.unreachable_candidates(self._polled) | lost, terms)
        successor.check_completeness(me, heard, terms)
        self._election.check_voters(me, voters)
        return terms

    async def _gather_wal(self, request: VoteRequest) -> tuple[Report, list[Report], Terms]:
        """Until this member has all that can be had. Returns the reports and the terms of the last check."""
        member, progress = self._member, _Progress()
        while True:
            self._run.step("detach")
            me, voters = await self._ask_for_votes(request)
            progress.note([me, *voters])
            stalled, is_fetching = progress.seconds_stalled, member.detachment.fetches_from is not None
            since_replay = progress.seconds_since_replay(me.name)
            if self._is_automatic and successor.is_stuck(
                me, seconds_since_replay=since_replay, seconds_stalled=stalled, is_fetching=is_fetching
            ):
                successor.check_need_not_give_way(me, voters)
                self._on_waiting(f"the replay of {me.name} stands still")
            if (source := successor.best_wal_source(me, voters)) and me.is_standby and stalled < timings.FETCH_STALL:
                await self._fetch(source)
            elif is_fetching:
                self._ledger.fetch_from(None)
            elif me.is_final and me.is_standby and not self._restart_to_forget_later_timeline(me):
                if terms := self._try_to_conclude(me, voters, progress):
                    return me, voters, terms
            elif progress.is_out_of_time or member.activity.failure or member.shutdown.has_begun:
                raise OperationalError(f"this member has not replayed its own WAL to the end: {member.describe()[1]}")
            await asyncio.sleep(0.01 + min(stalled / 10, 0.2))

    def _try_to_conclude(self, me: Report, voters: list[Report], progress: _Progress) -> Terms | None:
        """None while waiting may help."""
        try:
            terms = self._check(me, voters)
        except Refusal as refusal:
            if not successor.may_yet_show_wal(voters) or progress.is_out_of_time:
                raise
            if progress.seconds_stalled > timings.GIVE_WAY:
                self._on_waiting(str(refusal))
            return None
        is_worth_waiting = successor.may_have_more(me, voters) and progress.seconds_stalled <= timings.BYSTANDER_STALL
        return None if is_worth_waiting else terms

    def _restart_to_forget_later_timeline(self, me: Report) -> bool:
        """A standby that has fetched a later timeline's history would name that as the new timeline's parent."""
        member = self._member
        must_restart = member.data.newest_history_file() > me.timeline and member.postmaster.started_at < self._began_at
        if must_restart:
            member.server.request_restart()
        return must_restart

    async def _ask_for_votes(self, request: VoteRequest) -> tuple[Report, list[Report]]:
        """Each round renews the votes, and brings fresh reports."""
        self._votes_asked_at = clock.now()
        await self._election.cast_own_vote(request)

        async def ask(name: str, address: str) -> Report | Refusal | None:
            try:
                return await self._election.ask_for_vote(address, request, _VOTE_CALL_SECONDS)
            except OperationalError as error:
                if isinstance(error, Refusal) and error.code is not Code.NOT_READY:
                    return error
                self._lost.add(name)
                return None

        replies = await asyncio.gather(
            *(ask(name, to) for name, to in self._addresses.items() if name not in self._lost)
        )
        for refusal in (reply for reply in replies if isinstance(reply, Refusal)):
            raise refusal
        return await self._reports.fresh(), [reply for reply in replies if isinstance(reply, Report)]

    async def _fetch(self, source: Report) -> None:
        observer = self._member.observer
        self._run.step(f"fetch from {source.name}")
        self._ledger.fetch_from(self._peers.source(source))

        async def has_it() -> bool:
            sample = await observer.refresh()
            return sample is not None and (observer.timeline, sample.replayed) >= (source.timeline, source.replayed)

        if await poll(has_it, _FETCH_SECONDS):
            self._ledger.fetch_from(None)
