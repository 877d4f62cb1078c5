"""WAL file names and histories, against a model in which every position knows who wrote it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.postgres.timelines import SEGMENT_NAME, SKIPPED_TIMELINE, History, parse_segment_name, segment_name
from agent.wire.lsn import format_lsn
from tests.harness.seeded import seeded

END = 200


@st.composite
def two_histories(draw):
    """Two branches of one tree of promotions."""
    tree = [History(1)]
    for timeline in range(2, draw(st.integers(2, 8))):
        parent = draw(st.sampled_from(tree))
        fork = parent.start + draw(st.integers(1, 20))
        tree.append(History(timeline, (*parent.forks, (parent.timeline, fork))))
    return draw(st.sampled_from(tree)), draw(st.sampled_from(tree))


def writer_at(history, position):
    return next((timeline for timeline, end in history.forks if position < end), history.timeline)


@seeded
@given(two_histories())
def test_histories_part_where_their_writers_first_differ(pair):
    one, other = pair
    expected = next((at for at in range(END) if writer_at(one, at) != writer_at(other, at)), None)
    assert one.divergence_point(other) == other.divergence_point(one) == expected
    assert not one.clashes_with(other)


@seeded
@given(two_histories(), st.integers(0, END // 8))
def test_a_segment_belongs_to_whoever_wrote_its_last_byte(pair, number):
    assert pair[0].timeline_of_segment(number, 8) == writer_at(pair[0], number * 8 + 7)


def test_one_number_chosen_twice_is_a_clash():
    one, other = History(2, ((1, 100),)), History(2, ((1, 120),))
    assert one.clashes_with(other)
    assert History(3, ((1, 100), (2, 150))).clashes_with(other)
    assert one.divergence_point(other) == 100


@seeded
@given(two_histories(), st.text(st.characters(exclude_characters="\n"), max_size=20))
def test_a_history_file_is_read_whatever_its_reasons_say(pair, reason):
    history = pair[0]
    text = "\n".join(f"{timeline}\t{format_lsn(end)}\t{reason}\n" for timeline, end in history.forks)
    assert History.parse(history.timeline, text) == history


def test_a_skipped_timeline_has_no_ancestors():
    assert History.parse(4, SKIPPED_TIMELINE.decode()).forks == ()


@pytest.mark.parametrize("text", ["1", "one 0/1", "1 100", "1\t0/"])
def test_a_damaged_history_is_refused(text):
    with pytest.raises(ValueError):
        History.parse(2, text)


@seeded
@given(st.integers(1, 2**32 - 1), st.integers(0, 2**33), st.integers(20, 30))
def test_segment_names_round_trip_and_sort_in_order(timeline, number, size_bits):
    size = 1 << size_bits
    name = segment_name(timeline, number, size)
    assert SEGMENT_NAME.fullmatch(name)
    assert parse_segment_name(name, size) == (timeline, number)
    assert name < segment_name(timeline, number + 1, size)


def test_the_low_part_of_a_name_wraps_at_4_gib():
    assert segment_name(1, 255, 16 << 20) == "0000000100000000000000FF"
    assert segment_name(1, 256, 16 << 20) == "000000010000000100000000"
