"""Two copies of a segment are the same WAL if they differ only after its switch record."""

import random
import struct
from zlib import crc32

import pytest

from agent.archive.storage.repository import ConflictingFile, Repository
from agent.archive.storage.store import open_store
from agent.archive.wal.files import PAGE_BYTES
from agent.archive.wal.padding import clear_padding, wal_length
from tests.harness.wal import NAME, SIZE, SYSTEM, paged, record

SWITCH = struct.pack("=I12xBB2xI", 24, 0x40, 0, 0xC0FFEE)


def cut_short(wal):
    """A standby's copy, whose stream ended with the page of the switch."""
    recycled = paged([record(2 * SIZE, random.Random(0))], start=1 << 20)
    whole_pages = wal + bytes(-len(wal) % PAGE_BYTES)
    return (whole_pages + recycled[len(whole_pages) :])[:SIZE]


def length_of(content, tmp_path):
    (tmp_path / NAME).write_bytes(content)
    with open(tmp_path / NAME, "rb") as file:
        return wal_length(file.fileno(), NAME)


@pytest.mark.parametrize("seed", range(30))
def test_the_switch_is_found_after_any_records(tmp_path, seed):
    dice = random.Random(seed)
    wal = paged([*(record(dice.choice((24, 50, 3000, 20_001)), dice) for _ in range(dice.randrange(20))), SWITCH])
    assert length_of(cut_short(wal), tmp_path) == len(wal)
    clear_padding(tmp_path / NAME)
    assert crc32((tmp_path / NAME).read_bytes()) == crc32(wal.ljust(SIZE, b"\0"))


@pytest.mark.parametrize("before_the_boundary", [0, 8, 16, 24])
def test_a_switch_that_spans_pages_or_segments(tmp_path, before_the_boundary):
    wal = paged([record(PAGE_BYTES - 40 - before_the_boundary, random.Random(1)), SWITCH])
    assert length_of(cut_short(wal), tmp_path) == len(wal)
    wal = paged([SWITCH], already_written=before_the_boundary % 24)
    assert length_of(cut_short(wal), tmp_path) == len(wal)


@pytest.mark.parametrize("length", [5000, 2 * SIZE])
def test_with_no_switch_nothing_is_cleared(tmp_path, length):
    content = cut_short(paged([record(length, random.Random(1))]))
    assert length_of(content, tmp_path) == SIZE
    clear_padding(tmp_path / NAME)
    assert crc32((tmp_path / NAME).read_bytes()) == crc32(content)


@pytest.mark.parametrize("order", [1, -1])
def test_the_archive_takes_either_copy_first_and_still_refuses_other_wal(tmp_path, order):
    repository = Repository(open_store(str(tmp_path / "archive")), SYSTEM)
    wal, other = (paged([record(9000, random.Random(seed)), SWITCH]) for seed in (1, 2))
    for content in [wal.ljust(SIZE, b"\0"), cut_short(wal)][::order]:
        (tmp_path / NAME).write_bytes(content)
        repository.put_wal(tmp_path / NAME, is_author=False)
    (tmp_path / NAME).write_bytes(cut_short(other))
    with pytest.raises(ConflictingFile):
        repository.put_wal(tmp_path / NAME, is_author=False)
