"""Turns a caller's request into an operation."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from agent.client import CallFailed
from agent.cluster.admit import View, admit, check_guards
from agent.cluster.context import Cluster
from agent.cluster.following import Following
from agent.cluster.operations import Result, Run, Work
from agent.cluster.promotion import ask_everyone, promote
from agent.cluster.switchover import switch_over
from agent.rules.intent import Intent
from agent.system import clock
from agent.wire.errors import Code, OperationalError, Refusal
from agent.wire.operations import (
    DemoteRequest,
    Operation,
    PromoteRequest,
    ReinitRequest,
    Request,
    State,
    SwitchoverRequest,
)
from agent.wire.peer import Report
from agent.wire.status import Phase, Role
from probes.diagnosis import Verdict

_GUARDS = {"member", "expected_timeline"}
_FORWARD_SECONDS = 8
_FORWARD_PATIENCE_SECONDS = 30
_FIRST_STREAM_SECONDS = 10
_FENCE_RECORD_SECONDS = 2
_WAITING = (Phase.WAITING_FOR_PEERS, Phase.WAITING_FOR_CONTROL_PLANE, Phase.WAITING_FOR_PROXY)


class Commands:
    def __init__(
        self, cluster: Cluster, following: Following, reload: Callable[[], Awaitable[dict[str, list[str]]]]
    ) -> None:
        self._cluster = cluster
        self._following = following
        self._reload_settings = reload

    def submit(self, kind: str, request: Request, key: str | None, *, is_forwarded: bool = False) -> Run:
        """Raises `Refusal` for what can be refused at once."""
        cluster = self._cluster
        signature = request.model_dump_json(exclude=_GUARDS)
        me = cluster.reporter.report_from_memory()
        if key is None or not cluster.operations.knows(key):
            check_guards(request, me)
        if run := cluster.operations.repeated(kind, signature, key):
            return run
        is_relayed = kind == "switchover" and cluster.member.intent.role is not Role.PRIMARY
        if is_relayed and is_forwarded:
            raise Refusal(Code.NO_PRIMARY, f"{me.name} is no longer the primary; read /cluster, and ask again")
        changes_roles = kind in ("promote", "demote", "switchover") and not is_relayed
        work = self._work(kind, request, is_relayed=is_relayed)
        return cluster.operations.start(kind, work, signature=signature, key=key, changes_roles=changes_roles)

    def _work(self, kind: str, request: Request, *, is_relayed: bool) -> Work:
        if isinstance(request, PromoteRequest):
            return partial(promote, self._cluster, request)
        if isinstance(request, DemoteRequest):
            return partial(self._demote, request)
        if isinstance(request, SwitchoverRequest):
            return partial(self._relay if is_relayed else self._switch_over, request)
        if isinstance(request, ReinitRequest):
            return partial(self._reinit, request)
        works = {"fence": self._fence, "unfence": self._unfence, "restart": self._restart, "reload": self._reload}
        return partial((works | {"backup": self._backup, "adopt": self._adopt})[kind], request)

    def _admit(self, kind: str, request: Request, named: Report | None = None) -> Intent:
        cluster = self._cluster
        member, other = cluster.member, cluster.operations.changing_roles
        # A fence is never kept waiting: the procedure that is under way sees it, and gives up.
        if other and other.kind not in (kind, "failover") and kind != "fence":
            raise Refusal(Code.BUSY, f"a {other.kind} is under way (/operations/{other.id}); ask again when it is over")
        view = View(
            member.intent,
            cluster.reporter.report_from_memory(),
            tuple(cluster.peers.live_reports()),
            named,
            can_replicate=bool(member.secrets.read("replication_password")) and not member.host.state.is_inside_data,
        )
        return admit(kind, request, view)

    async def _until(self, is_done: Callable[[], object], is_moot: Callable[[], object]) -> None:
        member = self._cluster.member
        await member.changed.until(lambda: is_done() or is_moot() or member.is_stopping, None)
        if not is_done():
            phase, reason = member.describe()
            raise OperationalError(f"{member.settings.name} is {phase}: {reason}")

    async def _until_running(self) -> None:
        member = self._cluster.member

        def is_stuck() -> bool:
            is_waiting = member.describe()[0] in _WAITING and member.intent.role is not Role.REPLICA
            return bool(member.failure or member.intent.is_fenced or (is_waiting and not member.has_consent))

        await self._until(lambda: member.describe()[0] is Phase.RUNNING and not member.wants_restart, is_stuck)

    async def _demote(self, request: DemoteRequest, run: Run) -> Result:
        cluster = self._cluster
        member = cluster.member
        run.step("ask")
        self._admit("demote", request)
        named = await self._look_up(request.primary)
        intent = self._admit("demote", request, named)
        run.accept()
        run.step("stop writes")
        member.intend(intent)
        await self._until(lambda: member.started_as is not Role.PRIMARY, lambda: False)
        await self._record("writes have stopped")
        return {"upstream": request.primary}

    async def _look_up(self, address: str) -> Report | None:
        """A member that is silent may still be named: stopping writes must not depend on anyone."""
        cluster = self._cluster
        try:
            own = cluster.reporter.report_from_memory()
            report = await cluster.peers.call(address, "/peer/v1/news", own, Report, timeout=1)
        except CallFailed as error:
            if error.verdict is Verdict.OTHER_CLUSTER:
                raise Refusal(Code.WRONG_CLUSTER, str(error)) from None
            return None
        except OperationalError:
            return None
        cluster.peers.hear(report, address)
        return report

    async def _switch_over(self, request: SwitchoverRequest, run: Run) -> Result:
        self._admit("switchover", request)
        if self._cluster.member.intent.is_fenced:
            raise Refusal(Code.FENCED, "the primary is fenced; unfence it, or promote a replica")
        return await switch_over(self._cluster, request.candidate, run)

    async def _relay(self, request: SwitchoverRequest, run: Run) -> Result:
        """Has the primary do it. The key makes asking again the way to wait."""
        cluster = self._cluster
        run.step("find the primary")
        answers = (await ask_everyone(cluster, 1)).answers.values()
        primary = max((other for other in answers if other.may_write), key=lambda other: other.timeline, default=None)
        if not primary:
            raise Refusal(Code.NO_PRIMARY, "no live primary can hand over; promote a replica instead")
        address = cluster.peers.source(primary).address
        body = request.model_copy(update={"member": primary.name, "expected_timeline": primary.timeline})
        headers = {"Idempotency-Key": run.keys[0] if run.keys else run.id}
        heard_at = clock.now()
        while True:
            path = f"/peer/v1/switchover?wait={'2s' if run.is_accepted else '0'}"
            try:
                reply = await cluster.peers.send("POST", address, path, body, timeout=_FORWARD_SECONDS, headers=headers)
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
                return operation.result

    async def _fence(self, request: Request, run: Run) -> Result:
        member = self._cluster.member
        member.intend(self._admit("fence", request))
        # Even "accepted" promises that the fence holds. A failure is reported below, once PostgreSQL is down.
        with suppress(OperationalError):
            await member.record_intent(_FENCE_RECORD_SECONDS)
        run.accept()
        run.step("stop")
        await self._until(lambda: not member.postmaster.process, lambda: not member.intent.is_fenced)
        await self._record("PostgreSQL is down")
        return None

    async def _record(self, done: str) -> None:
        try:
            await self._cluster.member.record_intent()
        except OperationalError as error:
            raise OperationalError(f"{done}, but a restart of the agent would forget that: {error}") from None

    async def _unfence(self, request: Request, run: Run) -> Result:
        member = self._cluster.member
        self._admit("unfence", request)
        if member.intent.is_fenced:
            run.step("ask")
            await self._cluster.peers.ask()
            self._following.review()
            intent = self._admit("unfence", request)
            # A fence is when people work on the files.
            member.observer.forget_wal_end()
            member.intend(intent)
            run.accept()
            run.step("start")
            await self._until_running()
        return None

    async def _restart(self, request: Request, run: Run) -> Result:
        member = self._cluster.member
        self._admit("restart", request)
        run.accept()
        run.step("restart")
        member.wants_restart, member.failure = True, None
        member.changed.notify()
        await self._until_running()
        return None

    async def _reinit(self, request: ReinitRequest, run: Run) -> Result:
        member = self._cluster.member
        run.step("ask")
        await ask_everyone(self._cluster)
        member.intend(self._admit("reinit", request))
        member.failure = None
        run.accept()
        run.step("set aside")
        try:
            await self._until(lambda: not member.intent.reinit, lambda: member.failure)
        except OperationalError:
            # Otherwise it would keep the old data down, waiting for room that may never come.
            if not member.is_stopping:
                member.intend(member.intent.replace(reinit=None))
            raise
        run.step("clone")
        await self._until_running()
        await member.changed.until(lambda: member.observer.is_streaming, _FIRST_STREAM_SECONDS)
        return None

    async def _reload(self, _request: Request, run: Run) -> Result:
        run.step("reload")
        return dict(await self._reload_settings())

    async def _adopt(self, _request: Request, run: Run) -> Result:
        archive = self._cluster.member.archive
        archive.check_adoption_allowed()
        run.accept()
        run.step("adopt the archive")
        return await archive.take_ownership()

    async def _backup(self, _request: Request, run: Run) -> Result:
        archive = self._cluster.member.archive
        archive.check_backup_allowed()
        run.accept()
        run.step("back up")
        return await archive.take_backup(lambda _: None)
