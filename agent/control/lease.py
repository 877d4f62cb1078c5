"""The Lease, whose holder is the primary.

Every write names the resourceVersion that it was decided on, and all but the first are patches, which cannot
create. So a call that arrives late changes nothing, whoever sent it. No time in the Lease is ever read: the holder
counts from when it sent its last good write, and the others from when they last saw a change, each on its own clock.

    0            0.2         0.7           0.9          1 duration
    write sent   next write  writes stop   dead man     others may take over
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from pydantic import ConfigDict, Field, ValidationError

from agent.control.interfaces import LeaseStore, LeaseWrite, StoredLease, StoreError
from agent.settings.model import Settings
from agent.system import clock
from agent.wire.base import Model
from agent.wire.errors import OperationalError

RENEWAL_SHARE = 0.2
WRITING_SHARE = 0.7
_UNHURRIED_SHARE = 0.4
_FORMAT = 1
_GRACE_AFTER_OUTAGE = 0.25


def identity_of(name: str, volume: str) -> str:
    """How the Lease names its holder."""
    return f"{name}_{volume}"


def name_of(identity: str) -> str:
    return identity.rpartition("_")[0]


class LeaseRecord(Model):
    """What a successor must know. Never more hopeful than what PostgreSQL does."""

    # What a later release adds is kept.
    model_config = ConfigDict(extra="allow")

    format: int = _FORMAT
    leader: str = ""
    """The holder that wrote this, still named after it let go."""
    is_released: bool = False
    system_id: str | None = None
    members: tuple[str, ...] = ()
    synchronous: int = 0
    """Every acknowledged commit is on this many of `members`, and on one more."""
    timeline: int = 0
    forks: tuple[tuple[int, int], ...] = ()
    position: int = 0
    is_final: bool = False
    reserved: int = 0
    successor: str | None = None
    """The address that a demotion named."""

    # The first release writes none of the following, and drops them.
    lock_id: str | None = None
    """Tells the leader from a namesake on a copy of its volume."""
    synchronous_in_force: int | None = None
    """How many replicas confirm a commit now. `synchronous` rises to it once they have caught up."""
    flushed: dict[str, int] = Field(default_factory=dict)
    """How far each replica has confirmed on this timeline. One that has less is an old copy."""

    def replace(self, **changes: object) -> "LeaseRecord":
        return self.model_copy(update=changes)


class Conflict(OperationalError):
    """The Lease has changed since the version that a write was decided on."""


@dataclass(frozen=True)
class ObservedLease:
    version: str | None
    """None where the Lease is missing."""
    holder: str | None
    duration: float
    record: LeaseRecord | None
    since: float
    is_unreadable: bool = False


class Lease:
    def __init__(
        self, store: LeaseStore, settings: Settings, identity: str, lock_id: str, on_change: Callable[[], None]
    ) -> None:
        self._lock_id = lock_id
        self._unanswered: set[str | None] = set()
        self._store = store
        self._on_change = on_change
        self._newest_version = 0
        self._reachable_since = 0.0
        self.duration = settings.lease_duration
        self.identity = identity
        self.seen: ObservedLease | None = None
        self.last_record: LeaseRecord | None = None
        """Outlives a deletion."""
        self.held_until = 0.0
        """When this member's writes must stop."""
        self.error: str | None = None
        self.failures = 0

    @property
    def is_mine(self) -> bool:
        """Also where an earlier run of this agent, which is surely dead, wrote it last."""
        seen = self.seen
        has_my_name = seen is not None and seen.holder == self.identity
        return has_my_name and not self.is_a_namesakes

    @property
    def is_a_namesakes(self) -> bool:
        """Held under this member's identity by a run that may be alive: on a copy of the volume, or another node."""
        seen = self.seen
        return bool(seen and seen.holder == self.identity and seen.record and seen.record.lock_id != self._lock_id)

    @property
    def may_become_mine(self) -> bool:
        """A write of this member's got no reply, and may have landed, or may yet."""
        return self.seen is not None and self.seen.version in self._unanswered

    @property
    def is_reachable(self) -> bool:
        return self.seen is not None and not self.error

    @property
    def delete_command(self) -> str:
        return self._store.delete_command

    def seconds_until_free(self) -> float:
        seen = self.seen
        if not seen or seen.is_unreadable:
            return math.inf
        if not seen.holder and seen.record and seen.record.is_released:
            return 0
        # After an outage the holder gets a moment to renew first.
        free_at = max(seen.since + seen.duration, self._reachable_since + seen.duration * _GRACE_AFTER_OUTAGE)
        return max(0, free_at - clock.now())

    async def follow(self) -> NoReturn:
        await self._store.watch(self._note_answer, self._on_watched, self._note_error)

    def _on_watched(self, stored: StoredLease | None, revision: str) -> None:
        if self._is_news(revision):
            self._see(stored)

    def _is_news(self, version: str) -> bool:
        """The watch can lag behind the answers to this member's own calls."""
        return not version.isdigit() or int(version) > self._newest_version

    def _see(self, item: StoredLease | None) -> None:
        before = self.seen
        version = item.version if item else None
        if before and before.version == version:
            return
        duration = (item and item.duration) or max(self.duration, before.duration if before else 0)
        record, is_unreadable = _read_record(item)
        self.seen = ObservedLease(version, item.holder if item else None, duration, record, clock.now(), is_unreadable)
        self.last_record = record or self.last_record
        if version and version.isdigit():
            self._newest_version = int(version)
        if version and not self.is_mine:
            self.held_until = min(self.held_until, clock.now())
        self._on_change()

    def _note_answer(self) -> None:
        if self.error:
            self.error, self._reachable_since = None, clock.now()
            self._on_change()

    def _note_error(self, error: StoreError) -> None:
        was_well, self.error = self.error is None, str(error)
        if was_well:
            self._on_change()

    async def _call(self, call: Callable[[float], Awaitable[StoredLease | None]]) -> StoredLease | None:
        # A holder must be left the time to ask for confirmation; nobody else is in such a hurry.
        share = RENEWAL_SHARE if clock.now() < self.held_until else _UNHURRIED_SHARE
        try:
            item = await call(self.duration * share)
        except StoreError as error:
            self._note_error(error)
            raise
        self._note_answer()
        return item

    async def read(self) -> ObservedLease:
        before = self.seen
        self._see_reply(await self._call(self._store.get), before)
        assert self.seen
        return self.seen

    def _see_reply(self, item: StoredLease | None, seen_when_sent: ObservedLease | None) -> None:
        """A reply can be overtaken by a later one. One that was not counts even with a lower version, as after a
        restore of the API server."""
        if self.seen is seen_when_sent or (item and self._is_news(item.version)):
            self._see(item)

    async def hold(self, record: LeaseRecord, version: str | None) -> None:
        """Takes or renews it; makes it where `version` is None. Raises `Conflict` or `StoreError`."""
        sent = clock.now()
        record = record.replace(leader=self.identity, lock_id=self._lock_id)
        record = record.replace(is_released=False, is_final=False, successor=None)
        await self._write(self.identity, record, version)
        if self.is_mine:
            self.held_until = max(self.held_until, sent + self.duration * WRITING_SHARE)

    async def release(self, record: LeaseRecord, version: str) -> None:
        """Only once writes have stopped."""
        self.held_until = min(self.held_until, clock.now())
        await self._write(None, record.replace(is_released=True), version)

    async def _write(self, holder: str | None, record: LeaseRecord, version: str | None) -> None:
        write = LeaseWrite(holder, self.duration, record.model_dump_json(), is_renewal=self.is_mine)
        before, self._unanswered = self.seen, {version}
        item = await self._call(lambda timeout: self._store.compare_and_swap(version, write, timeout))
        self._unanswered = set()
        if not item:
            await self.read()
            raise Conflict("the Lease was changed by someone else")
        self._see_reply(item, before)


def _read_record(item: StoredLease | None) -> tuple[LeaseRecord | None, bool]:
    text = item and item.record
    try:
        record = LeaseRecord.model_validate_json(text) if text else None
    except ValidationError:
        return None, True
    return (None, True) if record and record.format != _FORMAT else (record, False)
