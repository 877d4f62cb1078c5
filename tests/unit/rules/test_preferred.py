import pytest

from agent.rules.preferred import Lowering, available_replicas, is_preferred, next_lowering


def test_one_member_that_requires_the_quorum_keeps_it():
    assert is_preferred("preferred", ["preferred"]) and is_preferred("preferred", [])
    assert not is_preferred("preferred", ["preferred", "required"]) and not is_preferred("required", ["preferred"])


@pytest.mark.parametrize(
    ("flushed", "was_available", "is_available"),
    [
        pytest.param({"b": 100}, "", True, id="it has caught up"),
        pytest.param({"b": 60}, "", False, id="commits would wait for its backlog"),
        pytest.param({"b": 60}, "b", True, id="it is slow, but moves"),
        pytest.param({"b": 50}, "b", False, id="it is connected, but frozen"),
        pytest.param({"c": 100}, "b", False, id="only one that may not confirm streams"),
    ],
)
def test_which_replicas_can_confirm(flushed, was_available, is_available):
    assert available_replicas(["b"], flushed, 100, {"b": 50}, was_available) == ({"b"} if is_available else set())


def test_the_quorum_falls_after_a_wait_and_rises_at_once():
    lowering, seen = Lowering(), []
    for now, available in enumerate([2, 1, 1, 2, 1, 1, 1, 1, 0, 0, 0, 0, 1, 2, 3]):
        lowering = next_lowering(lowering, 2, available, now)
        seen.append(lowering.to)
    assert seen == [*[None] * 7, 1, 1, 1, 1, 0, 1, None, None]
