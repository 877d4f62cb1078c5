"""Faults that seeds have found, each cut down to its cause."""

from tests.simulation.network import NEVER, Fate
from tests.simulation.world import Shape, World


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


def test_a_fence_stops_a_standby_that_is_about_to_start():
    with World(Shape(members="ab")) as world:
        _, replica = world.start()
        replica.volume.seconds_per_change = 1
        replica.server.end("crashed")
        world.wait(0.5)
        assert world.call(replica, "fence").status == 200
        world.wait(5)


def test_two_replicas_of_one_name_do_not_fight_over_the_pods_address():
    with World(Shape()) as world:
        _, replica, _ = world.start()
        world.start_namesake(replica)
        calls = []
        world.network.interceptors.append(calls.append)
        world.wait(2)
        assert sum(call.what == "label" for call in calls) < 20


def test_a_lease_from_a_backup_does_not_shrink_the_quorum():
    with World(Shape(synchronous=1, lease_duration=4)) as world:
        primary, behind, ahead = world.start()
        ahead.kill()
        world.wait_until(lambda: ahead.name not in world.store.record["members"])
        backup = world.store.backups[-1]
        ahead.start()
        world.wait_until(lambda: world.is_whole() and ahead.name in world.store.record["members"])
        world.cut(behind, primary)
        world.wait(2)

        primary.kill()
        ahead.kill()
        world.store.set_down(True)
        world.store.restore(backup, bumps_revision=True)
        world.store.set_down(False)
        world.wait(20)
        assert not world.writers
