"""Five sequences of faults that the first release got wrong."""

from tests.simulation.network import NEVER, STORE, Fate
from tests.simulation.world import Shape, World


def test_a_takeover_whose_reply_was_lost_makes_no_second_writer():
    """The contender does not know that it holds the Lease, and must not confirm the old primary meanwhile."""
    with World(Shape(members="ab")) as world:
        old, new = world.start()
        world.wait(3)
        world.intercept("lease write", Fate(reply_delay=NEVER), sender=new)
        world.cut(old, new, STORE)
        assert world.wait_for_event("Lease taken", pod=new)

        world.cut(new, STORE)
        world.mend(old, new)
        assert not world.comes_true(lambda: old.is_writable, 20)

        world.cut(old, new)
        world.mend(new, STORE)
        world.wait_until(lambda: world.writers == [new])


def test_a_promise_outlives_a_restart():
    """The primary goes on by a replica's promise alone. That replica restarts, and is asked for its vote."""
    with World(Shape(settings_of={"c": {"candidate": False}})) as world:
        world.start()
        bystander = world.pods["c"]
        primary = world.primary
        (replica,) = set(world.pods.values()) - {primary, bystander}
        world.wait(3)
        world.cut(primary, STORE, bystander)
        world.wait(15)
        assert world.wait_for_event("/peer/v1/confirm", pod=replica)
        world.wait(0.03)

        world.cut(primary, replica)
        replica.kill()
        replica.start()
        world.wait(0.5)
        assert primary.is_writable
        assert world.call(bystander, "promote").status == 409
        world.wait_until(lambda: world.writers == [replica])


def test_a_reply_that_was_overtaken_does_not_unseat_the_new_primary():
    with World(Shape(members="ab", settings={"failover": "manual"})) as world:
        old, new = world.start()
        world.wait(3)
        slow_read = world.intercept("lease read", Fate(reply_delay=3.5), sender=new)
        old.kill()
        world.wait_until(lambda: slow_read)

        assert world.call(new, "promote").status == 200
        server = new.server
        world.wait(20)
        assert server.is_writable


def test_a_fence_holds_although_founding_fails_at_that_moment():
    with World(Shape(members="a")) as world:
        founder = world.pods["a"]
        first_write = world.intercept("lease write", Fate(request_delay=NEVER))
        founder.start()
        world.wait_until(lambda: first_write)

        assert world.call(founder, "fence").status == 200
        world.wait(30)
        assert founder.intent["isFenced"]
        assert not world.writers


def test_old_crashes_do_not_turn_a_restart_into_a_failover():
    with World(Shape()) as world:
        primary, *_ = world.start()
        world.wait(3)
        # With the API server away it does not resign while it crashes.
        world.cut(primary, STORE)
        world.wait(6)
        primary.is_postgres_broken = True
        primary.server.end("crashed")
        for _ in range(4):
            assert world.wait_for_event("launch", pod=primary)
        primary.is_postgres_broken = False
        world.wait(10)
        world.mend(primary, STORE)
        world.wait(60)

        assert world.call(primary, "restart").status == 200
        world.wait(20)
        assert (world.writers, primary.server.timeline) == ([primary], 1)
