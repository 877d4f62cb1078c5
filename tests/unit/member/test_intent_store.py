"""The store applies transitions to the current intent, and tells memory apart from disk."""

import asyncio

import pytest

from agent.member.intent_store import IntentStore, new_promotion_id
from agent.rules.intent import Intent
from agent.system import clock
from agent.system.waiting import Notifier
from agent.wire.errors import OperationalError


class Disk:
    """A state directory with one record."""

    def __init__(self):
        self.saves, self.is_broken = 0, False

    def open(self, _name, default):
        self.value = self.durable = default
        return self

    def save(self, value):
        self.value, self.saves = value, self.saves + 1

    async def flush(self, _timeout):
        if self.is_broken:
            raise OperationalError("read-only")
        self.durable = self.value


def open_store():
    disk, changed, heard = Disk(), Notifier(), []
    store = IntentStore(disk, changed)
    changed.listen(lambda: heard.append(store.value))
    return store, disk, heard


def test_each_transition_builds_on_the_last_and_listeners_see_its_result():
    store, disk, heard = open_store()
    store.apply(Intent.with_fence, True)
    store.apply(Intent.reinit_asked, "b:8000", discards=True)
    assert [(intent.is_fenced, intent.reinit) for intent in heard] == [(True, None), (True, "discard")]
    asyncio.run(store.flush())
    assert disk.durable == heard[-1]


def test_a_fence_counts_at_once_on_a_broken_disk_and_only_the_flush_fails():
    store, disk, _ = open_store()
    disk.is_broken = True
    store.apply(Intent.with_fence, True)
    with pytest.raises(OperationalError):
        asyncio.run(store.flush())
    assert store.value.is_fenced and not disk.durable.is_fenced


def test_no_change_wakes_nobody_but_retries_a_failed_write():
    store, disk, heard = open_store()
    store.apply(Intent.with_fence, False)
    store.apply(Intent.with_data_seen, None)
    assert (heard, disk.saves) == ([], 2)


def test_a_transition_that_refuses_changes_nothing():
    def refuse(_intent):
        raise OperationalError("no")

    store, disk, heard = open_store()
    with pytest.raises(OperationalError):
        store.apply(refuse)
    assert (store.value, heard, disk.saves) == (Intent(), [], 0)


def test_only_a_new_role_or_upstream_is_logged(caplog):
    store, _, _ = open_store()
    with caplog.at_level("INFO"):
        store.apply(Intent.following, "b:8000")
        store.apply(Intent.with_fence, True)
        store.apply(Intent.as_primary)
    assert caplog.messages == ["this member is to be the replica of b:8000", "this member is to be the primary"]


def test_promotion_ids_sort_by_time_and_differ_within_one_instant(monkeypatch):
    ids = []
    for moment in (1_700_000_000, 1_700_000_000, 1_700_000_001, 4_000_000_000):
        monkeypatch.setattr(clock, "wall_time_ns", lambda moment=moment: moment * 10**9)
        ids.append(new_promotion_id())
    assert ids[0] != ids[1] and max(ids[:2]) < ids[2] < ids[3]
