"""Gives the control plane's consent where there is no Lease: by the settings and the members, or by an operator."""

import logging
import math

from agent.cluster.choose import choose
from agent.cluster.context import Cluster
from agent.cluster.following import Following
from agent.cluster.opening import unheard_claimants, why_namesake_may_write, why_not_found, why_not_reopen
from agent.cluster.reopening import step_down_if_wal_is_lost
from agent.cluster.settling import settle_forgotten_handover
from agent.cluster.wal_evidence import in_same_cluster, unheard_replicas
from agent.control.interfaces import Network
from agent.control.operator import ask_operator
from agent.system import clock
from agent.system.waiting import PeriodicTask
from agent.wire.errors import OperationalError
from agent.wire.peer import DataState
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
_REFRESH_SECONDS = 15
_WAITING_SECONDS = 0.5
_PROMOTE_SECONDS = 15
# Replicas that have lost their primary call it every second. A founder that knows no peers gives them time to.
_LISTEN_SECONDS = 2.5


class Steward:
    def __init__(self, cluster: Cluster, following: Following, client: Network) -> None:
        self._cluster = cluster
        self._following = following
        self._client = client
        settings = cluster.member.settings
        self._has_operator = settings.control_plane != "none"
        self._named: str | None = None if self._has_operator else settings.primary or settings.own_address
        self._asked_at = -math.inf
        self._began_at: float | None = None
        self.is_up = not self._has_operator
        cluster.peers.listed = tuple(filter(None, (*settings.peers, settings.primary)))
        self.task = PeriodicTask("asking the control plane", self._decide, _REFRESH_SECONDS, longest_retry=5)
        cluster.member.changed.on_difference(self._circumstances, self.task.wake)

    def _circumstances(self) -> object:
        cluster = self._cluster
        intent = cluster.member.intent
        others = [(r.session, r.role, r.holding, r.wal_end == 0) for r in cluster.peers.live_reports()]
        own = intent.role, intent.handover, cluster.member.observer.is_wal_end_due
        return own, cluster.operations.changing_roles, sorted(others, key=str)

    async def _decide(self) -> float | None:
        cluster = self._cluster
        member = cluster.member
        self._began_at = self._began_at or clock.now()
        if self._has_operator:
            await self._hear_operator()
        if member.intent.role is None and member.data.is_standby():
            member.intend(member.intent.following(None if self._is_named() else self._named))
        member.guide(may_start=True)
        if cluster.operations.changing_roles:
            return None
        if member.intent.handover:
            await settle_forgotten_handover(cluster)
        if member.intent.handover:
            return _WAITING_SECONDS
        if member.has_consent or member.guidance.primary:
            return None
        if cluster.reporter.report_from_memory().holding is DataState.EMPTY:
            await self._consider_founding()
        elif member.intent.role is not Role.REPLICA:
            await self._consider_opening()
        elif member.lost_wal and not self._has_operator and member.settings.failover == "automatic":
            await self._have_replica_take_over()
        else:
            self._following.leaderless_reason = None
            return 2 if self._has_operator else None
        return _WAITING_SECONDS

    async def _have_replica_take_over(self) -> None:
        """With no control plane, nobody else knows that this former primary will not open. The replica checks all
        that it does for any promotion."""
        cluster = self._cluster
        outcome = await cluster.peers.ask()
        others = in_same_cluster(cluster.reporter.report_from_memory(), outcome.answers.values())
        if not (ranked := choose(others)) or any(other.may_write for other in others):
            self._wait(Phase.WAITING_FOR_PEERS, "no replica can take over yet")
            return
        request = {"member": ranked[0].name, "expectedTimeLineID": ranked[0].timeline}
        try:
            address = cluster.peers.source(ranked[0]).address
            await cluster.peers.send("POST", address, "/pg/promote", request, timeout=_PROMOTE_SECONDS)
        except OperationalError as error:
            self._wait(Phase.WAITING_FOR_PEERS, f"{ranked[0].name} was asked to: {error}")

    async def _hear_operator(self) -> None:
        member, peers = self._cluster.member, self._cluster.peers
        is_waiting = not member.has_consent and not member.guidance.primary
        if clock.now() - self._asked_at < (_WAITING_SECONDS if is_waiting else _REFRESH_SECONDS) * 0.9:
            return
        try:
            word = await ask_operator(
                self._client, member.settings, member.secrets, member.observer.system_id, member.observer.timeline
            )
        except OperationalError as error:
            self.is_up = False
            if not member.guidance.may_start or (is_waiting and member.intent.role is not Role.REPLICA):
                member.wait_for(Phase.WAITING_FOR_CONTROL_PLANE, f"waiting for the operator: {error}")
            if member.intent.handover and not self._cluster.operations.changing_roles:
                await settle_forgotten_handover(self._cluster)
            raise
        self.is_up, self._asked_at, self._named = True, clock.now(), word.primary
        self._following.system_id_on_record = str(word.system_id) if word.system_id else None
        listed = tuple(filter(None, (*word.members, word.primary)))
        if listed != peers.listed:
            peers.listed = listed
            self._cluster.background.start(peers.ask())

    def _is_named(self) -> bool:
        return self._named is not None and self._cluster.peers.is_me(self._named)

    def _wait(self, phase: Phase, reason: str) -> None:
        member = self._cluster.member
        if member.intent.role is Role.REPLICA:
            self._following.leaderless_reason = reason
            self._following.review()
        elif not member.guidance.waiting or member.guidance.waiting[0] is not Phase.FAILED or phase is Phase.FAILED:
            member.wait_for(phase, reason)

    async def _consider_founding(self) -> None:
        cluster = self._cluster
        member, peers = cluster.member, cluster.peers
        outcome = await peers.ask()
        self._following.review()
        me = cluster.reporter.report_from_memory()
        if member.guidance.primary or me.holding is not DataState.EMPTY:
            return
        if not self._is_named():
            self._following.leaderless_reason = None if self._named else "the operator names no primary yet"
            member.intend(member.intent.following(member.intent.upstream or self._named))
            return
        reason = why_not_found(me, [*outcome.answers.values(), *peers.live_reports()], outcome.silent)
        if not reason and (system_id := self._following.system_id_on_record):
            reason = f"this member is empty, and the operator has cluster {system_id} on record; have it name another"
        if reason:
            if member.intent.role is Role.PRIMARY:
                member.intend(member.intent.following(None))
            self._wait(Phase.WAITING_FOR_PEERS, reason)
        elif self._is_listening():
            self._wait(Phase.WAITING_FOR_PEERS, "listening for replicas of an earlier cluster before running initdb")
        else:
            member.intend(member.intent.replace(role=Role.PRIMARY, upstream=None))
            member.guide(writes_until=math.inf, waiting=None)

    def _is_listening(self) -> bool:
        member = self._cluster.member
        could_have_replicas = member.secrets.read("replication_password") and not member.settings.peers
        is_early = clock.now() - (self._began_at or 0) < _LISTEN_SECONDS
        return bool(could_have_replicas and is_early and not self._has_operator)

    async def _consider_opening(self) -> None:
        cluster = self._cluster
        member, peers = cluster.member, cluster.peers
        outcome = await peers.ask()
        self._following.review()
        if member.intent.role is Role.REPLICA or member.intent.handover or cluster.operations.changing_roles:
            return
        me = cluster.reporter.report_from_memory()
        silent = {} if self._has_operator else peers.silent_candidates(outcome)
        silent |= unheard_claimants(me.timeline, [me, *outcome.answers.values()])
        answers, recorded = list(outcome.answers.values()), self._following.system_id_on_record
        unheard = unheard_replicas(me, answers, member.guidance.voters, member.guidance.synchronous_replicas)
        if recorded not in (None, me.system_id):
            self._wait(
                Phase.FAILED,
                f"PGDATA holds cluster {me.system_id} and the operator has {recorded} on record; check the volume",
            )
        elif not self._is_named() and (self._has_operator or member.intent.role is None):
            phase = Phase.WAITING_FOR_CONTROL_PLANE if self._has_operator else Phase.WAITING_FOR_PEERS
            self._wait(phase, f"{self._named or 'nobody'} is named as the primary, so this member stays closed")
        elif reason := why_namesake_may_write(me, answers):
            self._wait(Phase.WAITING_FOR_PEERS, reason)
        elif step_down_if_wal_is_lost(cluster, answers):
            return
        elif reason := why_not_reopen(me, answers, silent, unheard):
            self._wait(Phase.WAITING_FOR_PEERS, reason)
        else:
            member.intend(member.intent.replace(role=Role.PRIMARY, upstream=None))
            member.guide(writes_until=math.inf, waiting=None)
