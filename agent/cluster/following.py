"""Draws the conclusions from what the others have said: whom to follow, and when to step down."""

import logging

from agent.cluster.context import Cluster
from agent.cluster.opening import superseded_by, word_silence
from agent.cluster.wal_comparison import WalComparison
from agent.rules.divergence import clashes, history_of
from agent.rules.replication import WalSource
from agent.system.waiting import PeriodicTask
from agent.wire.lsn import format_lsn
from agent.wire.peer import DataState, Report
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
_DIVERGED = (
    "this replica has WAL that its primary lacks, on the same timeline, so it may hold the only copy of some commits; "
    "copy what you need from it, then run `pgpod reinit`, which sets its data aside; "
    "or, to keep this data instead, demote the primary and run `pgpod promote --force` here"
)


class Following:
    def __init__(self, cluster: Cluster, comparison: WalComparison) -> None:
        self._comparison = comparison
        self._cluster = cluster
        self.system_id_on_record: str | None = None
        """The control plane's."""
        self.leaderless_reason: str | None = None
        """Why there is no primary, where the control plane knows better than that nobody has said to be one."""
        self.task = PeriodicTask("following the primary", self._review, 5)
        cluster.member.changed.listen(self.task.wake)

    async def _review(self) -> None:
        self.review()

    def review(self) -> None:
        cluster = self._cluster
        member, peers = cluster.member, cluster.peers
        if not peers.may_call:
            return
        if member.observer.system_id and not member.intent.system_id and not member.intent.reinit:
            member.intend(member.intent.replace(system_id=member.observer.system_id))
        # What was found of the data goes with it. An unchanged intent is written again, if that failed before.
        has_data = member.observer.control is not None
        member.intend(member.intent if has_data else member.intent.replace(is_diverged=False, has_stray_wal=False))
        me, others = cluster.reporter.report_from_memory(), peers.live_reports()
        if member.intent.role is Role.PRIMARY and me.holding is DataState.EMPTY and member.intent.system_id:
            log.error("stepping down, since PGDATA is empty and held cluster %s", member.intent.system_id)
            member.intend(member.intent.following(None))
        if member.intent.role is Role.PRIMARY and (later := superseded_by(me, others)):
            log.log(logging.WARNING if me.may_write else logging.INFO, "stepping down for %s", later.name)
            member.intend(member.intent.following(peers.source(later).address))
        if member.intent.role is Role.PRIMARY:
            member.primary_report = None
            member.guide(upstream=None, primary=None)
        elif member.intent.is_diverged and not member.intent.reinit:
            member.primary_report = None
            member.guide(upstream=None, primary=None)
            member.wait_for(Phase.FAILED, _DIVERGED)
        elif primary := self._live_primary(me, others):
            self._follow(me, primary, others)
        else:
            self._go_without(me, others)
        member.guide(yet_to_call=tuple(peers.yet_to_call()))
        if cluster.tenure:
            cluster.tenure.review_synchronous_replicas()
        else:
            member.guide(voters=tuple(known.name for known in peers.known.members if known.is_candidate))
            cluster.synchronous.review(None, holds_lease=False)

    def _is_ours(self, me: Report, other: Report) -> bool:
        own = None if self._cluster.member.intent.reinit else me.system_id
        return own in (None, other.system_id) and self.system_id_on_record in (None, other.system_id)

    def _live_primary(self, me: Report, others: list[Report]) -> Report | None:
        """Never one that another is known to have replaced."""
        primaries = [other for other in others if other.is_primary and other.may_write and self._is_ours(me, other)]
        witnesses = others if self._cluster.member.intent.reinit else [me, *others]
        return next((primary for primary in primaries if not superseded_by(primary, witnesses)), None)

    def _follow(self, me: Report, primary: Report, others: list[Report]) -> None:
        cluster = self._cluster
        member, peers = cluster.member, cluster.peers
        intent = member.intent
        leader = peers.source(primary)
        relay = self._chosen_relay(me, primary, others)
        if not relay:
            intent = intent.following(leader.address)
        does_clash = me.holding is DataState.USABLE and clashes(history_of(me), intent.lineage, primary)
        if me.holding is DataState.USABLE and not does_clash:
            reached = {timeline: mark for timeline, mark in intent.lineage.items() if timeline == me.timeline}
            intent = intent.replace(lineage=reached | primary.lineage)
        member.intend(intent)
        peers.known.add(primary, to=primary.members)
        member.primary_report, member.primary_heard_at = primary, peers.live()[primary.name].heard_at
        if (pledge := cluster.pledges.current) and primary.timeline >= pledge.timeline:
            cluster.pledges.end()
        must_wait = does_clash or intent.has_stray_wal or self._comparison.must_wait(primary)
        member.guide(upstream=None if must_wait else relay or leader, primary=leader)
        if member.guidance.may_start:
            member.guide(waiting=None)

    def _chosen_relay(self, me: Report, primary: Report, others: list[Report]) -> WalSource | None:
        """A replica that a caller told this one to follow, for as long as it streams from the same primary."""
        member, peers = self._cluster.member, self._cluster.peers
        if not member.intent.upstream or member.intent.chosen_on_timeline != primary.timeline:
            return None
        # Only what streams from the primary itself can confirm its commits.
        if primary.is_synchronous and me.is_candidate:
            return None
        chosen = peers.peer(member.intent.upstream).report
        if chosen and chosen in others and chosen.is_standby and chosen.system_id == me.system_id:
            leads_to = peers.peer(chosen.upstream).report if chosen.upstream else None
            if leads_to and leads_to.name == primary.name and not chosen.is_terminating:
                return peers.source(chosen)
        return None

    def _go_without(self, me: Report, others: list[Report]) -> None:
        member, peers = self._cluster.member, self._cluster.peers
        member.primary_report = None
        upstream = member.guidance.upstream
        now_there = upstream and peers.peer(upstream.address).report
        is_stranger = now_there and now_there.system_id != me.system_id
        # A primary that only restarts is found again by PostgreSQL itself, even while its agent is silent.
        is_kept = upstream and upstream.address == member.intent.upstream and not is_stranger
        member.guide(upstream=upstream if is_kept else None, primary=None)
        if stranger := next((other for other in others if other.is_primary and not self._is_ours(me, other)), None):
            expected = me.system_id if me.system_id not in (None, stranger.system_id) else self.system_id_on_record
            member.wait_for(
                Phase.FAILED,
                f"{stranger.address} is the primary of cluster {stranger.system_id}, not of {expected}, and is not "
                "followed; correct the addresses, or run `pgpod reinit` to set this data aside and clone that cluster",
            )
        elif member.intent.role is Role.REPLICA and member.guidance.may_start:
            member.wait_for(
                Phase.WAITING_FOR_PEERS, self._word_loss() + (self.leaderless_reason or self._word_absence())
            )

    def _word_loss(self) -> str:
        if self._cluster.member.has_reset_wal:
            return (
                "pg_resetwal has discarded this member's WAL, so it waits for a replica to take over, and then sets "
                "its data aside and clones; if no other copy is left, delete intent.json in its state directory and "
                "restart: "
            )
        if not (lost := self._cluster.member.lost_wal):
            return ""
        return (
            f"this former primary lacks WAL that it wrote up to {format_lsn(lost[1])}, so it takes no writes until a "
            "replica has taken over, or `pgpod promote --force` accepts the loss: "
        )

    def _word_absence(self) -> str:
        peers = self._cluster.peers
        if not peers.addresses():
            return "this replica knows no other member; set PGPOD_PRIMARY, or promote it"
        errors = {address: error for address in peers.addresses() if (error := peers.peer(address).error)}
        return f"no live primary is known ({word_silence(errors) or 'no member says that it is one'})"
