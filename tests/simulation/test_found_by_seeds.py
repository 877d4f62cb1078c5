"""Faults that seeds have found, each cut down to its cause."""

import pytest

from tests.simulation.network import NEVER, Fate
from tests.simulation.world import Shape, World

unfixed = pytest.mark.xfail(strict=True)


def test_a_clone_asks_again_when_the_reply_to_its_join_is_lost():
    with World(Shape(members="ab")) as world:
        _, replica = world.start()
        world.intercept("/peer/v1/join", Fate(reply_delay=NEVER))
        replica.replace_volume(world.blank_volume())
        replica.start()
        world.wait_until(world.is_whole, 60)


def test_one_failed_read_of_the_lease_does_not_keep_a_replica_from_taking_over():
    """Its watch stays connected throughout, so no new connection tells it that the API server answers."""
    with World(Shape(members="ab")) as world:
        primary, replica = world.start()
        world.wait(3)
        primary.cut_power()
        world.intercept("lease read", Fate(request_delay=NEVER), sender=replica)
        world.wait_until(lambda: replica.is_writable, 30)
