import pytest

from agent.rules.pooler import choose_primary, is_same_run
from agent.wire.pooler import MemberView


def view(name, timeline, *, serves=True, system_id="1", session="s"):
    place = {"address": f"{name}:8000", "pg_address": f"{name}:5432"}
    return MemberView(name=name, session=session, system_id=system_id, timeline=timeline, is_serving=serves, **place)


@pytest.mark.parametrize(
    ("answering", "current", "chosen"),
    [
        ([], None, None),
        ([view("a", 1, serves=False), view("b", 1)], None, "b"),
        ([view("b", 1), view("a", 2)], view("b", 1), "a"),
        ([view("a", 1), view("b", 1)], view("a", 1), "a"),
        ([view("a", 1), view("b", 1)], view("b", 1), "b"),
        # The new primary is silent, and the old one has yet to hear that it was replaced.
        ([view("a", 1)], view("b", 2), None),
        # A stray replica on a later timeline is no primary.
        ([view("a", 1), view("b", 5, serves=False)], view("a", 1), "a"),
        # The same member, restored from an older copy.
        ([view("b", 1, session="later")], view("b", 2), "b"),
        # A member that made a cluster of its own does not draw the clients away, but a cluster made anew gets them.
        ([view("a", 1), view("b", 9, system_id="2")], view("a", 1), "a"),
        ([view("b", 1, system_id="2")], view("a", 3), "b"),
    ],
)
def test_the_choice_does_not_depend_on_who_answered_first(answering, current, chosen):
    for order in (answering, answering[::-1]):
        found = choose_primary(order, current)
        assert (found and found.name) == chosen


def test_a_restarted_agent_is_another_run():
    assert is_same_run(view("a", 3), view("a", 1))
    assert not any(is_same_run(view("a", 1), other) for other in (None, view("b", 1), view("a", 1, session="later")))
