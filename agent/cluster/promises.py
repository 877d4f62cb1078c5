"""A member's promises not to contend for the Lease, by which its holder goes on while the API server is away.

A promise covers voting for others too. It is not stored, since a volume can be lost or read-only: an agent that has
just started assumes that the run before it had promised. The rules have no I/O.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from agent.control.lease import ObservedLease, name_of
from agent.system import clock
from agent.wire.peer import FailsafeRequest, Report
from agent.wire.status import Role


@dataclass(frozen=True)
class Promise:
    until: float
    holder: str | None = None
    """None for the promise that is assumed at the start."""
    lock_id: str | None = None
    lease_version: str | None = None
    """The last that the holder had written; for an assumed promise, the first that this agent saw."""


def knows_of_another_primary(
    request: FailsafeRequest, me: Report, others: Iterable[Report], seen: ObservedLease | None
) -> bool:
    """Then the holder that asks for a promise gets none."""
    if me.role is Role.PRIMARY or max(me.timeline, me.led_timeline) > request.timeline:
        return True
    if seen and seen.version and seen.holder != request.holder:
        return True
    if request.lock_id is None:
        return False
    is_a_namesakes = seen is not None and seen.record is not None and seen.record.lock_id != request.lock_id
    name = name_of(request.holder)
    return is_a_namesakes or any(o.name == name and o.may_write and o.lock_id != request.lock_id for o in others)


def is_ended_by(promise: Promise, seen: ObservedLease) -> bool:
    """Whether the Lease shows that nobody relies on the promise any more."""
    record = seen.record
    # A contender whose write landed, and who never began its timeline, says nothing of the holder before it.
    if not record or not seen.version or record.reserved > record.timeline:
        return False
    if promise.holder is None:
        # A write made since the start gives its holder longer than any earlier promise did.
        return record.is_released or promise.lease_version not in (None, seen.version)
    is_by_holder = record.leader == promise.holder and promise.lock_id in (None, record.lock_id)
    return record.is_released and is_by_holder and not _is_older(seen.version, promise.lease_version)


def _is_older(version: str, other: str | None) -> bool:
    return other is not None and version.isdigit() and other.isdigit() and int(version) < int(other)


class Promises:
    def __init__(self, lease_duration: float | None) -> None:
        """`lease_duration` is None without the Lease."""
        self._started_at = clock.now()
        self._promises = [Promise(self._started_at + lease_duration)] if lease_duration else []

    def give(self, request: FailsafeRequest) -> None:
        same = [
            given for given in self._in_force() if (given.holder, given.lock_id) == (request.holder, request.lock_id)
        ]
        until = max([clock.now() + request.seconds, *(given.until for given in same)])
        others = [given for given in self._in_force() if given not in same]
        self._promises = [*others, Promise(until, request.holder, request.lock_id, request.lease_version)]

    def note_lease(self, seen: ObservedLease) -> bool:
        """Whether that ended a promise."""
        in_force = self._in_force()
        self._promises = [self._dated(promise, seen) for promise in in_force if not is_ended_by(promise, seen)]
        return len(self._promises) < len(in_force)

    def _dated(self, promise: Promise, seen: ObservedLease) -> Promise:
        if promise.holder or promise.lease_version is not None:
            return promise
        until = max(promise.until, self._started_at + seen.duration)
        return replace(promise, until=until, lease_version=seen.version or "")

    def _in_force(self) -> list[Promise]:
        now = clock.now()
        return [promise for promise in self._promises if now < promise.until]

    @property
    def seconds_left(self) -> float:
        return max([0, *(promise.until - clock.now() for promise in self._promises)])

    @property
    def last_given_to(self) -> tuple[str, str] | None:
        """The holder's name and lock ID, while that promise is in force."""
        given = [(name_of(p.holder), p.lock_id) for p in self._in_force() if p.holder and p.lock_id]
        return given[-1] if given else None
