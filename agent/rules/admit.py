"""Whether a request may be obeyed, and the intent that it leads to."""

from dataclasses import dataclass, field

from agent.rules.control import ControlView
from agent.rules.intent import Intent
from agent.wire.errors import Code, Refusal
from agent.wire.operations import DemoteRequest, PromoteRequest, ReinitRequest, Request
from agent.wire.peer import DataState, Report


@dataclass(frozen=True)
class View:
    me: Report
    others: tuple[Report, ...] = ()
    """The members that are known to be alive."""
    named: Report | None = None
    """The member that the request names, if it answered. That may be this one."""
    can_replicate: bool = True
    control: ControlView = field(default_factory=ControlView)
    operation: tuple[str, str] | None = None
    """The kind and the ID of the one that is changing roles."""
    has_live_source: bool = False


def busy_with(kind: str, operation_id: str) -> Refusal:
    return Refusal(Code.BUSY, f"a {kind} is under way (/operations/{operation_id}); ask again when it is over")


def check_guards(request: Request, me: Report) -> None:
    if request.member not in (None, me.name):
        raise Refusal(Code.WRONG_MEMBER, f"this is {me.name}, not {request.member}; call that member's own address")
    if request.expected_timeline not in (None, me.timeline):
        raise Refusal(
            Code.TIMELINE_CHANGED,
            f"{me.name} is on timeline {me.timeline}, not {request.expected_timeline}; read /cluster and decide again",
        )


def admit(intent: Intent, kind: str, request: Request, view: View) -> Intent:
    """Raises `Refusal`. A procedure may have more to do before it records what is returned."""
    me = view.me
    # A fence is never kept waiting: the procedure that is under way sees it, and gives up.
    if view.operation and view.operation[0] not in (kind, "failover") and kind != "fence":
        raise busy_with(*view.operation)
    check_guards(request, me)
    if kind in ("fence", "unfence"):
        return intent.with_fence(kind == "fence")
    if me.is_terminating:
        raise Refusal(Code.NOT_READY, f"{me.name} is stopping; ask another member, or wait for it to come back")
    if isinstance(request, DemoteRequest):
        return _demote(intent, request, view)
    if intent.is_fenced and kind in ("promote", "restart", "reinit"):
        raise Refusal(Code.FENCED, f"{me.name} is fenced; unfence it first")
    if intent.is_fenced and kind == "switchover":
        raise Refusal(Code.FENCED, "the primary is fenced; unfence it, or promote a replica")
    if isinstance(request, ReinitRequest):
        return _reinit(intent, request, view)
    if me.holding is not DataState.USABLE and kind in ("promote", "restart"):
        raise Refusal(Code.NOT_READY, f"{me.name} has no usable data yet (it is {me.phase}); wait for it")
    if isinstance(request, PromoteRequest):
        return _promote(intent, request, view)
    return intent


def _promote(intent: Intent, request: PromoteRequest, view: View) -> Intent:
    rival = next((other for other in view.others if other.may_write), None)
    if rival and not view.me.may_write and (view.control.lease or not request.force):
        raise Refusal(
            Code.PRIMARY_ALIVE, f"{rival.name} at {rival.address} is the primary; use a switchover, or demote it first"
        )
    return intent.as_primary()


def _demote(intent: Intent, request: DemoteRequest, view: View) -> Intent:
    me, named = view.me, view.named
    if request.primary == me.address or (named and named.name == me.name):
        raise Refusal(Code.INVALID_REQUEST, f"{request.primary} is this member; name the one that it is to follow")
    if named and named.system_id and me.system_id and named.system_id != me.system_id:
        raise Refusal(
            Code.WRONG_CLUSTER,
            f"{request.primary} has system ID {named.system_id} and this member {me.system_id}; check the address",
        )
    if me.leads_standby:
        raise Refusal(Code.IS_PRIMARY, f"{me.name} leads a standby cluster, and takes no writes; use a switchover")
    if not view.can_replicate:
        raise Refusal(Code.INVALID_SETTINGS, "a replica needs PGPOD_REPLICATION_PASSWORD; set it and restart first")
    return intent.following(request.primary, chosen_on_timeline=me.timeline)


def _reinit(intent: Intent, request: ReinitRequest, view: View) -> Intent:
    if view.me.may_write:
        raise Refusal(Code.IS_PRIMARY, f"{view.me.name} is the primary, and its data the only whole copy; switch over")
    if view.me.leads_standby:
        if not view.has_live_source:
            raise Refusal(Code.NO_PRIMARY, "the source does not answer; keep this data until it can be copied")
        return intent.reinit_asked(None, discards=request.discard)
    primary = next((other for other in view.others if other.is_primary or other.leads_standby), None)
    if not primary:
        raise Refusal(Code.NO_PRIMARY, "no live primary is known to clone from; keep this data until there is one")
    return intent.reinit_asked(primary.address, discards=request.discard)
