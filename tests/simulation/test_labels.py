"""The order in which the label that `pgpod-rw` selects moves."""

import pytest

from tests.simulation.network import NEVER, Fate
from tests.simulation.world import Shape, World


def labelled_primary(world):
    return {name for name, pod in world.store.pods.items() if pod.role == "primary"}


def follow_labels(world):
    """Returns a list that grows by each new set of Pods that the Service selects."""
    seen, set_pod = [labelled_primary(world)], world.store.set_pod

    def note(name, listed):
        set_pod(name, listed)
        if labelled_primary(world) != seen[-1]:
            seen.append(labelled_primary(world))

    world.store.set_pod = note
    return seen


@pytest.mark.parametrize("cause", ["switchover", "eviction", "lost node"])
def test_the_service_is_never_empty_while_the_primary_changes(cause):
    with World(Shape(members="ab")) as world:
        old, new = world.start()
        world.wait(3)
        seen = follow_labels(world)
        if cause == "switchover":
            world.send(old, "switchover")
        elif cause == "eviction":
            old.terminate(deletes_pod=True)
        else:
            old.cut_power()
        world.wait_until(lambda: seen[-1] == {new.name})

        assert seen == [{old.name}, {old.name, new.name}, {new.name}]


def test_a_former_primary_gives_its_label_up_though_its_successor_cannot_label_itself():
    with World(Shape(members="ab")) as world:
        old, new = world.start()
        world.wait(3)
        world.network.interceptors.append(
            lambda it: Fate(NEVER) if (it.what, it.sender.pod) == ("label", new) else None
        )
        assert world.call(old, "switchover").status == 200
        assert labelled_primary(world) == {old.name}

        world.wait_until(lambda: not labelled_primary(world), 3)
