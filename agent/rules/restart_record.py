"""How the record of a cluster's restarts changes and merges, and how it reads as an operation."""

from collections.abc import Mapping

from agent.rules.restart import holder_of_turn
from agent.wire.errors import Code, Problem, Refusal
from agent.wire.operations import Operation, State, TimedStep
from agent.wire.restart import Mark, RestartEnd, RestartPlan
from agent.wire.shared import SharedState

KIND = "cluster_restart"
# The whole shared state must fit in the body of one call.
_PLANS_KEPT = 4
_LONGEST_ERROR = 500


def _order(plan: RestartPlan) -> tuple[int, str]:
    return plan.serial, plan.id


def latest(state: SharedState) -> RestartPlan | None:
    """Only this one is carried out. Two that were asked for at once have the same serial, and the ID decides."""
    return max(state.restarts.values(), key=_order, default=None)


def under_way(state: SharedState) -> RestartPlan | None:
    plan = latest(state)
    return plan if plan and not plan.end else None


def merge_restarts(own: Mapping[str, RestartPlan], theirs: Mapping[str, RestartPlan]) -> dict[str, RestartPlan]:
    both = {key: _merge_plan(own[key], theirs[key]) for key in own.keys() & theirs.keys()}
    return {plan.id: plan for plan in sorted({**own, **theirs, **both}.values(), key=_order)[-_PLANS_KEPT:]}


def _merge_plan(one: RestartPlan, other: RestartPlan) -> RestartPlan:
    """A success outranks a failure, which a member that was cut off may have concluded by itself."""
    marks = {
        name: max((plan.marks[name] for plan in (one, other) if name in plan.marks), key=_mark_order)
        for name in sorted({*one.marks, *other.marks})
    }
    ends = [end for end in (one.end, other.end) if end]
    end = max(ends, key=lambda end: (not end.error, end.is_fault_of_settings, end.model_dump_json()), default=None)
    return one.model_copy(update={"marks": marks, "end": end})


def _mark_order(mark: Mark) -> tuple[object, ...]:
    return mark.serial, mark.restarts, mark.has_turn


def _with(state: SharedState, plan: RestartPlan) -> SharedState:
    return state.model_copy(update={"restarts": merge_restarts(state.restarts, {plan.id: plan})})


def check_none_under_way(state: SharedState, but: str | None = None) -> None:
    if (plan := under_way(state)) and plan.id != but:
        raise Refusal(Code.BUSY, f"a restart of the cluster is under way; wait for /operations/{plan.id}")


def with_plan(state: SharedState, plan: RestartPlan) -> SharedState:
    check_none_under_way(state)
    last = latest(state)
    return _with(state, plan.model_copy(update={"serial": last.serial + 1 if last else 1}))


def with_mark(
    state: SharedState, plan_id: str, name: str, *, has_turn: bool, restarted_in: float | None = None
) -> SharedState:
    if not (plan := state.restarts.get(plan_id)):
        return state
    old = plan.marks.get(name, Mark())
    added = () if restarted_in is None else ((count_restarts(plan), round(restarted_in, 3)),)
    mark = Mark(serial=old.serial + 1, has_turn=has_turn, restarts=old.restarts + added)
    return _with(state, plan.model_copy(update={"marks": {name: mark}}))


def with_end(state: SharedState, plan_id: str, end: RestartEnd) -> SharedState:
    if not (plan := state.restarts.get(plan_id)) or plan.end:
        return state
    end = end.model_copy(update={"error": end.error and end.error[:_LONGEST_ERROR]})
    return _with(state, plan.model_copy(update={"end": end}))


def count_restarts(plan: RestartPlan) -> int:
    return sum(len(mark.restarts) for mark in plan.marks.values())


def as_operation(state: SharedState, plan: RestartPlan) -> Operation:
    done = sorted((place, name, seconds) for name, mark in plan.marks.items() for place, seconds in mark.restarts)
    steps = [TimedStep(name=f"restart {name}", seconds=seconds) for _, name, seconds in done]
    if name := holder_of_turn(plan):
        steps.append(TimedStep(name=f"restart {name}", seconds=0))
    outcome, error, result = State.RUNNING, None, None
    if plan.end and not plan.end.error:
        outcome, restarted = State.SUCCEEDED, [name for _, name, _ in done]
        result = {"restarted": restarted, "skipped": plan.end.skipped, "blockedCommits": plan.blocks_commits}
    elif plan.end:
        message = f"{plan.end.error}; no other member was restarted after that"
        outcome, error = State.FAILED, Problem(code=Code.FAILED, message=message)
    elif (last := latest(state)) and last.id != plan.id:
        message = f"another restart of the cluster took its place; see /operations/{last.id}"
        outcome, error = State.FAILED, Problem(code=Code.BUSY, message=message)
    return Operation(
        id=plan.id, kind=KIND, state=outcome, started_at=plan.started_at, steps=steps, error=error, result=result
    )
