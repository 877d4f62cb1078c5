"""Which member may start an operation under an `Idempotency-Key`.

A member marks itself as deciding before it asks the others, so of two that can reach each other, at least one sees the
other. Those that are asked remember the claim, so that it is still known while the claimant is away.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from agent.wire.errors import Code, Refusal
from agent.wire.keys import KeyedOperation, KeyReply
from agent.wire.operations import Request, State

_BEST_FIRST = (State.SUCCEEDED, State.RUNNING, State.FAILED)


class Turn(Enum):
    START = auto()
    ASK_AGAIN = auto()
    GIVE_WAY = auto()
    """Stop deciding, so that a member with a lower name can go ahead."""


def signature_of(request: Request) -> str:
    return request.model_dump_json(exclude={"member", "expected_timeline", "forward"})


def best_found(replies: Iterable[KeyReply]) -> KeyedOperation | None:
    """A switchover is on record at several members, and one that only passed it on may have lost track of it."""
    found = (reply.found for reply in replies if reply.found)
    return min(found, key=lambda one: _BEST_FIRST.index(one.operation.state), default=None)


def decide_turn(own: KeyReply, others: Sequence[KeyReply]) -> Turn:
    """For a key whose operation no member that answered has. Raises `Refusal`."""
    answered = {reply.name for reply in (own, *others)}
    if away := sorted({name for reply in (own, *others) for name in reply.claimants} - answered):
        raise Refusal(
            Code.MEMBER_UNREACHABLE,
            f"a call with that Idempotency-Key reached {away[0]}, which does not answer now; repeat the call when it "
            "is back, or use a new key to start another operation",
        )
    if must_give_way(own.name, others):
        return Turn.GIVE_WAY
    return Turn.ASK_AGAIN if any(reply.is_deciding for reply in others) else Turn.START


def must_give_way(name: str, others: Iterable[KeyReply]) -> bool:
    return any(reply.is_deciding and reply.name < name for reply in others)


def check_same_request(found: KeyedOperation, kind: str, request: Request, *, must_be_on: str | None) -> None:
    is_same = (found.operation.kind, found.signature) == (kind, signature_of(request))
    if not is_same or must_be_on not in (None, found.member):
        raise Refusal(
            Code.KEY_REUSED,
            f"that Idempotency-Key was used for another {found.operation.kind}, on {found.member}; use a new one",
        )
