"""Which cluster an archive belongs to, and which timeline a restore follows."""

import pytest

from agent.archive.storage.catalog_cache import read_catalog
from agent.archive.storage.compression import CorruptFile, compress
from agent.archive.storage.origin import INITDB, origin_of
from agent.archive.storage.ownership import why_not_owner
from agent.archive.storage.repository import Owner, Repository
from agent.archive.storage.source import open_source
from agent.archive.storage.store import open_store
from agent.archive.wal.standby_retention import unoffered_timelines
from agent.postgres.timelines import History
from agent.settings.retention import is_suspiciously_short, parse_retention
from agent.wire.errors import OperationalError

SYSTEM = "7000000000000000001"
PROMOTED = "1\t0/3000060\tno recovery target specified\n"
RESTORED = f"{PROMOTED}# pgpod: restored as 0123456789abcdef\n"
BY_HAND = "1\t0/3000060\tbefore 2030-01-31 12:00:00.000001+00\n\n"
THEN_PROMOTED = "\n2\t0/5000060\tno recovery target specified\n"
# As stored. Later releases must read these texts.
OWNER_1 = b"""{"format":1,"origin":"initdb","cluster":"orders","namespace":"shop","member":"orders-0",
"since":"2030-01-31T12:00:00.000000Z","movingTo":null,"awaitsRestore":false}"""
END_1 = b'{"format":1,"segment":"000000010000000000000007"}'
OWNER = Owner.model_validate_json(OWNER_1)


@pytest.fixture
def repository(tmp_path):
    return Repository(open_store(str(tmp_path)), SYSTEM)


def test_a_promotion_keeps_the_origin_and_a_restore_changes_it():
    assert origin_of("") == origin_of(PROMOTED + THEN_PROMOTED) == INITDB
    assert origin_of(RESTORED) == origin_of(RESTORED + THEN_PROMOTED) == "0123456789abcdef"
    assert INITDB != origin_of(BY_HAND) == origin_of(BY_HAND + THEN_PROMOTED) != origin_of(BY_HAND.replace("31", "30"))
    again = f"{RESTORED}{THEN_PROMOTED}# pgpod: restored as feed\n"
    assert [origin_of(again, up_to_timeline=n) for n in (1, 2, 3)] == [INITDB, "0123456789abcdef", "feed"]
    assert History.parse(2, RESTORED) == History.parse(2, PROMOTED)


@pytest.mark.parametrize(
    ("origin", "cluster", "namespace", "is_owner"),
    [
        (INITDB, "orders", "shop", True),
        (INITDB, "orders", None, True),
        (None, "orders", "shop", True),
        ("feed", "orders", "shop", False),
        (INITDB, "staging", "shop", False),
        (INITDB, "orders", "staging", False),
    ],
)
def test_any_known_difference_tells_a_copy_from_the_owner(origin, cluster, namespace, is_owner):
    assert (why_not_owner(OWNER, origin, cluster, namespace) is None) == is_owner


def test_the_newest_record_counts_and_a_damaged_one_is_never_taken_for_none(repository):
    assert repository.owner() == (0, None)
    repository.store.put_new(f"{SYSTEM}/owner/00000001.json", [OWNER_1])
    repository.store.put_new(f"{SYSTEM}/end.json", [END_1])
    assert repository.owner() == (1, OWNER) and read_catalog(repository).known_end() == 8
    assert not repository.record_owner(1, OWNER)
    repository.store.put_new(f"{SYSTEM}/owner/00000002.json", [OWNER_1[:-5]])
    with pytest.raises(CorruptFile, match="adopt"):
        repository.owner()


def test_a_restore_passes_over_a_timeline_that_a_copy_added(repository):
    for timeline, text in {2: PROMOTED, 3: f'{PROMOTED}\n2\t0/5000060\tat restore point "x"\n'}.items():
        repository.store.put_new(f"{SYSTEM}/wal/{timeline:08X}.history.zst", compress([text.encode()]))
    assert read_catalog(repository).history.timeline == 3
    repository.record_owner(1, OWNER)
    assert read_catalog(repository).history.timeline == 2


def test_an_archive_that_is_half_moved_is_neither_used_nor_restored(repository):
    moving = OWNER.model_copy(update={"moving_to": "00000001"})
    repository.record_owner(1, moving)
    assert why_not_owner(moving, INITDB, "orders", "shop")
    with pytest.raises(OperationalError, match="being adopted"):
        open_source(repository.store.url)


def test_a_member_offers_each_history_file_once():
    history = History(9, tuple((timeline, timeline << 24) for timeline in range(1, 9)))
    assert unoffered_timelines(history, (SYSTEM, 7), SYSTEM) == [8, 9]
    assert (
        unoffered_timelines(history, None, SYSTEM) == unoffered_timelines(history, ("7", 7), SYSTEM) == [*range(2, 10)]
    )


def test_a_short_retention_is_a_slip_unless_it_is_written_in_seconds():
    texts = ("30", "3599", "6m", "59min", "500ms", "0.01d", "3600", "30s", "1m30s", "1h", "7d")
    assert [text for text in texts if is_suspiciously_short(parse_retention(text))] == list(texts[:6])
