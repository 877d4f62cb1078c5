"""Turns a caller's request into an operation."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from agent.client import CallFailed
from agent.cluster.operations.forget import Forget
from agent.cluster.operations.local import LocalOperations
from agent.cluster.operations.pause import Pausing
from agent.cluster.operations.promote import Promote
from agent.cluster.operations.runner import OperationRun, OperationRunner, Result, Work
from agent.cluster.operations.switchover import Switchover
from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.peers.reports import ReportBuilder
from agent.cluster.restart.requests import ClusterRestart
from agent.member.member import Member
from agent.rules.admit import check_guards
from agent.rules.keys import signature_of
from agent.system import clock
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.operations import (
    ClusterDemoteRequest,
    ClusterRestartRequest,
    DemoteRequest,
    ForgetRequest,
    Operation,
    PauseRequest,
    PromoteRequest,
    ReinitRequest,
    Request,
    State,
    SwitchoverRequest,
)
from agent.wire.status import Role

if TYPE_CHECKING:
    from agent.cluster.standby.service import Standby

_FORWARD_SECONDS = 8
_FORWARD_PATIENCE_SECONDS = 30

Reload = Callable[[], Awaitable[dict[str, list[str]]]]


class Commands:
    def __init__(
        self,
        member: Member,
        peers: PeerRegistry,
        reports: ReportBuilder,
        operations: OperationRunner,
        promote: Promote,
        switchover: Switchover,
        local: LocalOperations,
        pausing: Pausing,
        forget: Forget,
        restart: ClusterRestart,
        standby: "Standby | None",
        reload: Reload,
    ) -> None:
        self._member = member
        self._peers = peers
        self._reports = reports
        self._operations = operations
        self._promote = promote
        self._switchover = switchover
        self._local = local
        self._pausing = pausing
        self._forget = forget
        self._restart = restart
        self._standby = standby
        self._reload_settings = reload

    def submit(self, kind: str, request: Request, key: str | None, *, is_forwarded: bool = False) -> OperationRun:
        """Raises `Refusal` for what can be refused at once."""
        signature = signature_of(request)
        me = self._reports.from_memory()
        if key is None or not self._operations.knows(key):
            check_guards(request, me)
        if run := self._operations.repeated(kind, signature, key):
            return run
        must_forward = kind == "switchover" and self._member.intent.role is not Role.PRIMARY and not me.leads_standby
        if must_forward and is_forwarded:
            raise Refusal(Code.NO_PRIMARY, f"{me.name} is no longer the primary; read /cluster, and ask again")
        # A standby leader that hands over lets the Lease go, which it would keep while it changes roles.
        is_handover = kind == "switchover" and not must_forward and not me.leads_standby
        changes_roles = kind in ("promote", "demote", "cluster_demote") or is_handover
        work = self._work(kind, request, must_forward=must_forward)
        return self._operations.start(kind, work, signature=signature, key=key, changes_roles=changes_roles)

    def _work(self, kind: str, request: Request, *, must_forward: bool) -> Work:
        local = self._local
        if isinstance(request, PromoteRequest):
            return partial(self._promote.run, request)
        if isinstance(request, DemoteRequest):
            return partial(local.demote, request)
        if isinstance(request, ClusterDemoteRequest):
            return partial(self._demote_cluster, request)
        if isinstance(request, SwitchoverRequest):
            return partial(self._forward if must_forward else self._switch_over, request)
        if isinstance(request, ReinitRequest):
            return partial(local.reinit, request)
        if isinstance(request, PauseRequest):
            return partial(self._pausing.pause, request)
        if isinstance(request, ForgetRequest):
            return partial(self._forget.run, request)
        if isinstance(request, ClusterRestartRequest):
            return partial(self._restart.run, request)
        works = {"fence": local.fence, "unfence": local.unfence, "restart": local.restart, "reload": self._reload}
        return partial(
            (works | {"backup": self._backup, "adopt": self._adopt, "resume": self._pausing.resume})[kind], request
        )

    async def _switch_over(self, request: SwitchoverRequest, run: OperationRun) -> Result:
        if self._standby and self._member.is_standby_leader:
            return await self._standby.switchover.run(request.candidate, run)
        self._local.check("switchover", request)
        return await self._switchover.run(request.candidate, run)

    async def _demote_cluster(self, request: ClusterDemoteRequest, run: OperationRun) -> Result:
        if not self._standby:
            raise Refusal(
                Code.INVALID_SETTINGS,
                "PGPOD_STANDBY_OF is not set, so there is nothing to follow; set it on every member and restart them",
            )
        return await self._standby.demotion.run(request, run)

    async def _forward(self, request: SwitchoverRequest, run: OperationRun) -> Result:
        """Has the primary do it, and waits by asking again with the same idempotency key."""
        run.step("find the primary")
        answers = (await self._peers.ask_for_operation(1)).answers.values()
        primary = max((other for other in answers if other.is_leader), key=lambda other: other.timeline, default=None)
        if not primary:
            raise Refusal(Code.NO_PRIMARY, "no live primary can hand over; promote a replica instead")
        address = self._peers.source(primary).address
        body = request.model_copy(update={"member": primary.name, "expected_timeline": primary.timeline})
        headers = {"Idempotency-Key": run.keys[0] if run.keys else run.id}
        heard_at = clock.now()
        while True:
            path = f"/peer/v1/switchover?wait={'2s' if run.is_accepted else '0'}"
            try:
                reply = await self._peers.send("POST", address, path, body, timeout=_FORWARD_SECONDS, headers=headers)
            except CallFailed as error:
                if (error.never_sent and not run.is_accepted) or clock.now() - heard_at > _FORWARD_PATIENCE_SECONDS:
                    raise OperationalError(f"the primary stopped answering ({error}); read /cluster") from error
                run.accept()
                await asyncio.sleep(0.2)
                continue
            operation, heard_at = Operation.model_validate(reply), clock.now()
            run.adopt_steps(operation.steps)
            run.accept()
            if operation.error:
                raise OperationalError(operation.error.message)
            if operation.state is State.SUCCEEDED:
                run.warn_on_success(operation.warnings)
                return operation.result

    async def _reload(self, _request: Request, run: OperationRun) -> Result:
        run.step("reload")
        return dict(await self._reload_settings())

    async def _adopt(self, _request: Request, run: OperationRun) -> Result:
        archive = self._member.archive
        archive.check_adoption_allowed()
        run.accept()
        run.step("adopt the archive")
        return await archive.take_ownership()

    async def _backup(self, _request: Request, run: OperationRun) -> Result:
        archive = self._member.archive
        archive.check_backup_allowed()
        run.accept()
        run.step("back up")
        return await archive.take_backup(lambda _: None)
