"""How two members' data relate."""

from itertools import permutations

from agent.postgres.timelines import History
from agent.rules.divergence import (
    clashes,
    fork_passed,
    history_of,
    in_same_cluster,
    latest_timeline,
    shared_end,
    superseded_by,
)
from agent.wire.peer import DataState
from tests.harness.reports import ON_TIMELINE_2, primary, replica
from tests.harness.tables import table

SECOND = History(2, ((1, 100),))


@table(
    ("lineage", "other", "does_clash"),
    {
        "one promotion": ({2: "x"}, replica("b", lineage={2: "x"}, **ON_TIMELINE_2), False),
        "two promotions from one position": ({2: "x"}, replica("b", lineage={2: "y"}, **ON_TIMELINE_2), True),
        "two promotions from two positions": ({}, replica("b", timeline=2, forks=((1, 90),)), True),
        "a clash among the ancestors": ({1: "x"}, replica("b", lineage={1: "y"}), True),
        "an unknown ID proves nothing": ({2: "x"}, replica("b", **ON_TIMELINE_2), False),
        "a timeline that the other never entered": ({2: "x"}, replica("b", lineage={2: "y"}), False),
    },
)
def test_a_timeline_number_that_was_used_twice_is_noticed(lineage, other, does_clash):
    assert clashes(SECOND, lineage, other) is does_clash


def test_a_rewind_is_needed_only_strictly_past_the_fork():
    promoted = primary("b", **ON_TIMELINE_2)
    assert [fork_passed(History(1), replayed, promoted) for replayed in (99, 100, 101)] == [None, None, 100]
    assert fork_passed(history_of(promoted), 500, promoted) is None


def test_shared_wal_ends_at_the_shorter_member_or_at_the_fork():
    assert shared_end(replica("a", 150), replica("b", 120)) == 120
    assert shared_end(replica("a", 150), replica("b", 120, **ON_TIMELINE_2)) == 100


def test_only_usable_undiverged_data_of_this_cluster_is_evidence():
    others = [
        replica("b"),
        replica("c", system_id="8"),
        replica("d", is_diverged=True),
        replica("e", holding=DataState.UNUSABLE),
    ]
    assert in_same_cluster(replica("a"), others) == others[:1]


def test_a_promotion_counts_from_its_intent_and_not_once_it_was_given_up():
    assert latest_timeline(primary("b", led_timeline=2)) == 2
    assert latest_timeline(replica("b", led_timeline=2)) == 1


def test_of_two_primaries_exactly_one_steps_down():
    older = primary("a", lineage={1: "1"})
    for newer in (primary("b", lineage={1: "2"}), primary("b", **ON_TIMELINE_2), primary("b", led_timeline=2)):
        assert (superseded_by(older, [newer]), superseded_by(newer, [older])) == (newer, None)


def test_a_primary_steps_down_for_the_writer_of_the_latest_timeline():
    others = [replica("b", timeline=3), primary("c", timeline=3), primary("d", timeline=2)]
    assert {superseded_by(primary("a"), order).name for order in permutations(others)} == {"c"}
    assert (
        superseded_by(primary("a"), [replica("b", lineage={1: "z"}), primary("x", timeline=9, system_id="8")]) is None
    )
