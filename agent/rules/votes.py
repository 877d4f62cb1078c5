"""Votes for a candidate, and promises to the Lease's holder.

A vote detaches the member from its primary, so that its WAL stands still and that primary loses its confirmations.
The timeline number that it reserves is durable. The rest need not be: whoever is promoted later takes a higher
number, and a primary that sees a higher number steps down.

A promise is the failsafe: while the store is away, the holder goes on as long as every member promises to neither
contend nor vote. Promises are not stored, since a volume can be lost or read-only. Instead an agent that has just
started assumes that the run before it had promised.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from agent.rules.intent import Intent
from agent.rules.lease import LeaseView, ObservedLease, name_of
from agent.wire.errors import Code, Refusal
from agent.wire.peer import FailsafeRequest, Report, VoteRequest
from agent.wire.status import Role


def check_vote(request: VoteRequest, name: str, intent: Intent, cast: VoteRequest | None, *, could_write: bool) -> None:
    """`cast` is the vote in force. Raises `Refusal`."""
    if cast and cast.name != request.name:
        raise Refusal(Code.BUSY, f"{name} supports the promotion of {cast.name}; ask again when it is over")
    if could_write and intent.wants_writes and not request.force:
        raise Refusal(Code.PRIMARY_ALIVE, f"{name} is the primary; use a switchover, or demote it first")
    if intent.reserved.timeline >= request.timeline and intent.reserved.by != request.name:
        raise Refusal(Code.BUSY, f"timeline {request.timeline} is reserved for {intent.reserved.by}; ask again")


def check_no_handover(name: str, operation: str | None) -> None:
    """Either side of a handover has its timeline reserved already, and votes for nobody else."""
    if operation in ("switchover", "handover", "takeover"):
        raise Refusal(Code.BUSY, f"a {operation} is under way on {name}; ask again")


@dataclass(frozen=True)
class Contender:
    """One agent that could take the Lease. Namesakes differ in their lock IDs."""

    name: str
    address: str
    lock_id: str | None = None


def contenders_among(live: Iterable[Report], earlier: Iterable[Contender]) -> list[Contender]:
    """A member that is silent now counts as it was last heard."""
    heard = {(report.name, report.lock_id): Contender(report.name, report.address, report.lock_id) for report in live}
    names = {name for name, _ in heard}
    return [*(contender for contender in earlier if contender.name not in names), *heard.values()]


def must_promise(
    names: Collection[str], addresses: Mapping[str, str], at_renewal: Iterable[Contender], now: Iterable[Contender]
) -> list[Contender]:
    """A namesake that turns up while the store is away cannot speak for the agent that was there before it."""
    agents = {(contender.name, contender.lock_id): contender for contender in (*at_renewal, *now)}.values()
    by_name = {name: [agent for agent in agents if agent.name == name] for name in sorted(names)}
    return [agent for name, known in by_name.items() for agent in known or [Contender(name, addresses[name])]]


def may_promise(
    request: FailsafeRequest, me: Report, others: Iterable[Report], lease: LeaseView | None, *, is_electing: bool
) -> bool:
    """`is_electing`: this member has voted, or is changing roles. A takeover in flight may land at any moment."""
    if request.member_lock_id not in (None, me.lock_id):
        return False
    if is_electing or (lease and lease.may_become_mine):
        return False
    return not knows_of_another_primary(request, me, others, lease.observed if lease else None)


def knows_of_another_primary(
    request: FailsafeRequest, me: Report, others: Iterable[Report], observed: ObservedLease | None
) -> bool:
    if me.role is Role.PRIMARY or max(me.timeline, me.led_timeline) > request.timeline:
        return True
    if observed and observed.version and observed.holder != request.holder:
        return True
    if request.lock_id is None:
        # The first release cannot tell one run of an agent from another.
        return False
    if observed and observed.record and observed.record.lock_id != request.lock_id:
        return True
    name = name_of(request.holder)
    return any(other.name == name and other.may_write and other.lock_id != request.lock_id for other in others)


@dataclass(frozen=True)
class Promise:
    until: float
    holder: str | None = None
    """None for the promise that is assumed at the start."""
    lock_id: str | None = None
    lease_version: str | None = None
    """The last that the holder had written; for an assumed promise, the first that this agent saw."""


def is_ended_by(promise: Promise, observed: ObservedLease) -> bool:
    """Whether the Lease shows that nobody relies on the promise any more."""
    record = observed.record
    # A contender whose write landed, and who never began its timeline, says nothing of the holder before it.
    if not record or not observed.version or observed.is_from_backup or record.reserved > record.timeline:
        return False
    if promise.holder is None:
        # A write made since the start gives its holder longer than any earlier promise did.
        return record.is_released or promise.lease_version not in (None, observed.version)
    is_by_holder = record.leader == promise.holder and promise.lock_id in (None, record.lock_id)
    return record.is_released and is_by_holder and not _is_older(observed.version, promise.lease_version)


def _is_older(version: str, other: str | None) -> bool:
    return other is not None and version.isdigit() and other.isdigit() and int(version) < int(other)


@dataclass(frozen=True)
class Promises:
    started_at: float = 0
    given: tuple[Promise, ...] = ()

    @classmethod
    def assumed_at_start(cls, now: float, lease_duration: float) -> "Promises":
        return cls(now, (Promise(now + lease_duration),))

    def in_force(self, now: float) -> list[Promise]:
        return [promise for promise in self.given if now < promise.until]

    @property
    def no_election_until(self) -> float:
        return max((promise.until for promise in self.given), default=0)

    def with_promise(self, request: FailsafeRequest, now: float) -> "Promises":
        in_force = self.in_force(now)
        same = [given for given in in_force if (given.holder, given.lock_id) == (request.holder, request.lock_id)]
        until = max([now + request.seconds, *(given.until for given in same)])
        new = Promise(until, request.holder, request.lock_id, request.lease_version)
        return replace(self, given=(*(given for given in in_force if given not in same), new))

    def after_seeing(self, observed: ObservedLease, now: float) -> "Promises":
        kept = (promise for promise in self.in_force(now) if not is_ended_by(promise, observed))
        return replace(self, given=tuple(self._with_first_version(promise, observed) for promise in kept))

    def _with_first_version(self, promise: Promise, observed: ObservedLease) -> Promise:
        """Notes the first Lease seen since the start in the assumed promise. Its duration may exceed the setting."""
        if promise.holder or promise.lease_version is not None:
            return promise
        until = max(promise.until, self.started_at + observed.duration)
        return replace(promise, until=until, lease_version=observed.version or "")

    def last_given_to(self, now: float) -> tuple[str, str] | None:
        """The holder's name and lock ID, while that promise is in force."""
        given = [(name_of(p.holder), p.lock_id) for p in self.in_force(now) if p.holder and p.lock_id]
        return given[-1] if given else None
