"""Wires the parts together, owns every task, and ends them in order."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from agent.api.handlers import Api, Metrics
from agent.cluster.answers import Answers
from agent.cluster.commands import Commands
from agent.cluster.context import Cluster
from agent.cluster.election import Election
from agent.cluster.following import Following
from agent.cluster.gossip import Gossip
from agent.cluster.known import Known
from agent.cluster.labels import Labels
from agent.cluster.operations import Operations
from agent.cluster.peers import Peers
from agent.cluster.pledges import Pledges
from agent.cluster.prepared_data import settle_prepared_data
from agent.cluster.promises import Promises
from agent.cluster.reopening import may_start_primary
from agent.cluster.reporter import Reporter
from agent.cluster.slots import Slots
from agent.cluster.steward import Steward
from agent.cluster.switchover import hand_over
from agent.cluster.synchronous import SynchronousReplicas
from agent.cluster.tenure import Tenure
from agent.cluster.wal_comparison import WalComparison
from agent.control.interfaces import LeaseBackend, Network
from agent.member.interfaces import Host
from agent.member.loop import Loop
from agent.member.state import Member
from agent.member.upkeep import Upkeep
from agent.member.watch import Watch
from agent.metrics.figures import AgentFigures
from agent.rules.intent import Intent
from agent.rules.replication import WalSource
from agent.settings.model import Settings
from agent.settings.secrets import Secrets
from agent.status import StatusMaker
from agent.system import clock, randomness
from agent.system.waiting import PeriodicTask, TaskOwner
from agent.wire.errors import OperationalError
from agent.wire.join import JoinReply
from agent.wire.peer import JoinRequest
from agent.wire.status import Phase, Role, Status

log = logging.getLogger("agent")
_JOIN_SECONDS = 600
_FAREWELL_SECONDS = 0.5
_DRAIN_SECONDS = 3
# Left of PGPOD_STOP_TIMEOUT for the immediate shutdown itself.
_LAST_SECONDS = 1


class Agent:
    """One run of the agent. It reaches the outside world only through what it is given."""

    def __init__(
        self,
        settings: Settings,
        secrets: Secrets,
        host: Host,
        network: Network,
        lease_backend: LeaseBackend | None,
        *,
        until_bootstrapped: bool = False,
    ) -> None:
        self.member = self._member = member = Member(settings, secrets, host)
        intent, system_id = member.intent, member.observer.system_id
        if not intent.volume or (system_id and intent.system_id not in (None, system_id) and not intent.reinit):
            fresh = Intent(volume=randomness.hex_id(12), is_fenced=intent.is_fenced)
            member.intend(fresh)
        # A primary's own data never has a backup label, so an outside tool has restored this one to be a standby.
        is_restored_standby = host.data.is_standby() and host.data.has_backup_label() and not host.data.is_prepared()
        if member.intent.role is Role.PRIMARY and is_restored_standby:
            member.intend(member.intent.following(None).replace(led_timeline=0))
        self._until_bootstrapped = until_bootstrapped
        self._background = background = TaskOwner()
        self._client = network
        self._loop = Loop(
            member, self._join, lambda: may_start_primary(self._cluster), until_bootstrapped=until_bootstrapped
        )
        self._proxy_wait: tuple[float, float | None] = clock.now(), None
        self._tasks: list[asyncio.Task[Any]] = []

        watch, upkeep, pledges = Watch(member), Upkeep(member), Pledges(member)
        known = Known(member)
        promises = Promises(settings.lease_duration if settings.uses_lease else None)
        reporter = Reporter(member, known, promises)
        peers = Peers(member, known, reporter, self._client)
        synchronous = SynchronousReplicas(member, peers)
        reporter.synchronous_in_force = lambda: synchronous.in_force
        status = StatusMaker(member, watch, background, peers.ask)
        operations = Operations(host.state, background, member.changed.notify, member.warnings.current)
        tenure = Tenure(member, peers, promises, synchronous, operations, lease_backend) if lease_backend else None
        self._cluster = cluster = Cluster(
            member, status, reporter, peers, pledges, promises, synchronous, operations, background, tenure
        )
        comparison = WalComparison(cluster)
        following, slots = Following(cluster, comparison), Slots(cluster)
        self._steward = None if tenure else Steward(cluster, following, self._client)
        self._periodic_tasks: list[PeriodicTask] = [
            watch.task,
            upkeep.task,
            following.task,
            slots.task,
            Gossip(cluster).task,
        ]
        self._periodic_tasks += [comparison.task, member.warnings.task, upkeep.watching]
        if tenure:
            election = Election(cluster, tenure, following, watch)
            self._periodic_tasks += [tenure.task, election.task, Labels(member, tenure).task]
        if self._steward:
            self._periodic_tasks.append(self._steward.task)
        self.watch, self.upkeep, self._following = watch, upkeep, following
        self._answers = Answers(cluster, slots, upkeep, comparison)

    def make_api(self, metrics: Metrics, reload: Callable[[], Awaitable[dict[str, list[str]]]]) -> Api:
        self._cluster.operations.on_finished = metrics.observe_operation
        return Api(self._cluster, Commands(self._cluster, self._following, reload), self._answers, metrics)

    async def prepare(self) -> None:
        """Before the API is served."""
        await self._member.record_intent()

    async def _join(self, primary: WalSource) -> JoinReply:
        request = JoinRequest(report=self._cluster.reporter.report_from_memory())
        return await self._cluster.peers.call(primary.address, "/peer/v1/join", request, JoinReply, _JOIN_SECONDS)

    async def status(self) -> tuple[Status, bool]:
        look = await self._cluster.status.look()
        return look.status, look.has_answered

    def figures(self) -> AgentFigures:
        member, tenure = self._member, self._cluster.tenure
        began, ended = self._proxy_wait
        seconds_left = max(0, tenure.lease.held_until - clock.now()) if tenure else None
        return AgentFigures(
            postgres_restarts=member.restarts,
            proxy_wait_seconds=(ended or clock.now()) - began,
            proxy_ready=ended is not None,
            lease_held=bool(seconds_left) if tenure else None,
            lease_seconds_left=seconds_left,
            lease_renewal_failures=tenure.lease.failures if tenure else 0,
            control_plane_up=tenure.lease.is_reachable if tenure else bool(self._steward and self._steward.is_up),
            synchronous_wanted=member.guidance.synchronous_replicas,
            settings_valid=member.live.error is None,
            reloads=member.live.reloads,
        )

    def _start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(work)
        self._tasks.append(task)
        return task

    async def run(self, told_to_stop: asyncio.Event, *more_tasks: PeriodicTask) -> None:
        try:
            steps = self._start(self._loop.run())
            for work in (told_to_stop.wait(), self._after_proxy(), *(task.run() for task in more_tasks)):
                self._start(work)
            ended, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
            await self._stop(steps)
            for task in (*ended, steps):
                task.result()
        finally:
            await self._close()
        if self._until_bootstrapped and not self._member.observer.read_control():
            raise OperationalError("stopped before the data directory was ready; run it again")

    async def _after_proxy(self) -> None:
        """Everything that can leave the pod begins here."""
        member, tenure = self._member, self._cluster.tenure
        await self._client.wait_for_proxy(lambda reason: member.wait_for(Phase.WAITING_FOR_PROXY, reason))
        self._proxy_wait = self._proxy_wait[0], clock.now()
        self._cluster.peers.may_call = True
        is_alone = member.settings.control_plane == "none"
        phase = Phase.WAITING_FOR_PEERS if is_alone else Phase.WAITING_FOR_CONTROL_PLANE
        waiting = phase, "asking who the primary is"
        member.guide(waiting=waiting)
        async with asyncio.TaskGroup() as tasks:
            for coroutine in (tenure.lease.follow(), tenure.pods.watch()) if tenure else ():
                tasks.create_task(coroutine)
            await settle_prepared_data(self._cluster)
            member.guide(waiting=waiting)
            for coroutine in (member.archive.run(), *(task.run() for task in self._periodic_tasks)):
                tasks.create_task(coroutine)

    async def _stop(self, steps: "asyncio.Task[None]") -> None:
        cluster, member = self._cluster, self._member
        timeout = member.settings.stop_timeout
        member.stop_deadline = clock.now() + timeout - min(_LAST_SECONDS, timeout / 2)
        member.is_terminating = True
        log.info("stopping")
        member.changed.notify()
        if not steps.done():
            await self._pass_role_on()
        member.is_stopping = True
        member.changed.notify()
        await asyncio.wait([steps], timeout=self._seconds_left(timeout))
        member.changed.notify()
        await asyncio.wait([steps])
        farewells: list[Coroutine[Any, Any, object]] = [member.archive.finish(self._seconds_left(_DRAIN_SECONDS))]
        if cluster.peers.may_call:
            farewells.append(self._say_farewell())
        await asyncio.gather(*farewells)

    def _seconds_left(self, at_most: float) -> float:
        return min(at_most, max(0, self._member.stop_deadline - clock.now()))

    async def _pass_role_on(self) -> None:
        cluster, member = self._cluster, self._member
        operations, patience = cluster.operations, member.settings.stop_timeout * 0.6
        await member.changed.until(lambda: not operations.changing_roles, min(patience / 2, 3))
        if member.settings.hands_over and member.observer.is_primary and cluster.peers.addresses():
            run = operations.start("handover", lambda run: hand_over(cluster, run), changes_roles=True)
            await run.changed.until(lambda: run.is_over, self._seconds_left(patience))
            if run.is_refusal and run.operation.error:
                log.warning("the role was not handed over: %s", run.operation.error.message)

    async def _say_farewell(self) -> None:
        """A primary's final position lets a replica be promoted without force."""
        cluster = self._cluster
        with suppress(TimeoutError):
            async with asyncio.timeout(max(self._seconds_left(_DRAIN_SECONDS), _FAREWELL_SECONDS / 2)):
                release = [cluster.tenure.release_at_exit()] if cluster.tenure else []
                await asyncio.gather(cluster.peers.ask(timeout=_FAREWELL_SECONDS), *release)

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._background.close()
