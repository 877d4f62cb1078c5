"""Calls that reach any member, as they do through a Service."""

import itertools

import pytest

from agent.api.routes import ROUTES
from tests.simulation.network import NEVER, Fate
from tests.simulation.world import Shape, World

every_control_plane = pytest.mark.parametrize("control_plane", ["kubernetes", "none", "operator"])


def finish(world, *calls):
    world.wait_until(lambda: all(call.is_over for call in calls))
    return calls


def read(world, pod, path):
    return finish(world, world.get(pod, path))[0]


def restarts(world):
    """The name of the member of each restart on record."""
    pods = [pod for pod in world.pods.values() if pod.process]
    return [pod.name for pod in pods for one in read(world, pod, "/operations").body if one["kind"] == "restart"]


def run_as_first_release(pod):
    """It lacks the routes for keys, and refuses `forward`."""
    api = pod.process.api
    api._routes = {route.path: route for route in ROUTES if not route.path.endswith("-key")}
    handle = api.handle

    async def handle_strictly(request):
        assert b"forward" not in request.body or request.path.startswith("/peer/")
        return await handle(request)

    api.handle = handle_strictly


@every_control_plane
def test_a_call_is_passed_to_the_member_that_it_names(control_plane):
    with World(Shape(control_plane=control_plane)) as world:
        a, b, c = world.start()
        assert world.call(b, "restart", member=c.name).error["code"] == "wrong_member"
        call = world.call(b, "restart", member=c.name, forward=True, wait="0")
        assert (call.status, call.headers["Pgpod-Member"], call.headers["Pgpod-Forwarded-By"]) == (202, c.name, b.name)
        world.wait(5)
        assert [read(world, pod, call.headers["Location"]).body["state"] for pod in (a, b, c)] == ["succeeded"] * 3
        assert restarts(world) == [c.name]
        for asked, named in itertools.product((a, b), (b, c)):
            assert read(world, asked, f"/pg/status?member={named.name}").body["name"] == named.name
        assert read(world, a, "/operations/unknown").status == 404


@every_control_plane
def test_the_role_is_moved_through_a_member_that_takes_no_part(control_plane):
    with World(Shape(control_plane=control_plane)) as world:
        a, b, c = world.start()
        demoted = world.call(c, "demote", primary=b.address, forward=True, key="demote")
        assert (demoted.status, demoted.headers["Pgpod-Member"]) == (200, a.name)
        assert world.call(b, "demote", primary=b.address, forward=True, key="demote").body == demoted.body
        assert world.call(c, "promote", member=b.name, forward=True).status == 200
        world.wait_until(world.is_whole)
        assert world.primary is b
        assert world.call(a, "switchover", candidate=c.name, forward=True).status == 200
        assert world.primary is c


def test_an_unknown_or_silent_member_is_refused():
    with World(Shape(control_plane="none")) as world:
        a, b, c = world.start()
        unknown = world.call(b, "fence", member="z", forward=True)
        assert (unknown.status, unknown.error["code"]) == (409, "unknown_member")
        assert "a, b, c" in unknown.error["message"]
        assert read(world, b, "/pg/status?member=z").error["code"] == "unknown_member"
        a.freeze_agent()
        for call in (world.call(b, "fence", member="a", forward=True), read(world, c, "/pg/status?member=a")):
            assert (call.status, call.error["code"]) == (409, "member_unreachable")
        assert world.call(b, "backup", forward=True).error["code"] == "no_primary"
        a.freeze_agent(False)
        world.wait(15)
        assert world.is_whole()


@pytest.mark.parametrize("fate", [Fate(reply_delay=NEVER), Fate(repeat_after=3)], ids=["lost", "doubled"])
def test_a_forwarded_call_runs_once_whatever_befalls_it(fate):
    with World(Shape()) as world:
        a, b, _ = world.start()
        world.intercept("/pg/restart", fate)
        assert world.call(a, "restart", member=b.name, forward=True).status == 200
        world.wait(10)
        assert restarts(world) == [b.name]


def test_a_member_that_is_slow_to_reply_is_waited_for():
    with World(Shape()) as world:
        a, b, _ = world.start()
        for _ in range(4):
            world.intercept("/pg/restart", Fate(reply_delay=NEVER))
        assert world.call(a, "restart", member=b.name, forward=True).status == 200
        assert restarts(world) == [b.name]


def test_a_member_that_falls_silent_with_the_call_is_not_said_to_have_refused():
    with World(Shape()) as world:
        a, b, _ = world.start()
        call = world.send(a, "restart", member=b.name, forward=True)
        world.wait_for_event("/pg/restart", pod=b)
        b.freeze_agent()
        finish(world, call)
        assert (call.status, call.error["code"]) == (500, "outcome_unknown")


def test_a_name_that_leads_back_to_the_forwarder_makes_no_loop():
    with World(Shape()) as world:
        a, b, _ = world.start()
        call = world.send(a, "restart", member=b.name, forward=True)
        world.wait_for_event("/peer/v1/news", pod=b)
        world.network.names[b.host] = a
        assert finish(world, call)[0].error["code"] == "wrong_member"
        assert restarts(world) == []


@every_control_plane
def test_a_key_repeated_at_every_member_restarts_one(control_plane):
    with World(Shape(control_plane=control_plane)) as world:
        a, b, c = world.start()
        calls = [world.call(b, "restart", key="k", wait="0"), *(world.call(p, "restart", key="k") for p in (c, a, b))]
        assert [call.status for call in calls] == [202, 200, 200, 200]
        assert len({call.body["id"] for call in calls}) == 1
        assert world.call(c, "fence", key="k").error["code"] == "key_reused"
        assert world.call(a, "restart", key="k", member=c.name, forward=True).error["code"] == "key_reused"
        assert restarts(world) == [b.name]


@pytest.mark.parametrize("trouble", ["none", "a silent member", "a cut link"])
def test_repeats_at_the_same_moment_restart_one(trouble):
    with World(Shape(members="abcd", control_plane="none")) as world:
        a, b, c, d = world.start()
        if trouble == "a silent member":
            world.isolate(d)
        if trouble == "a cut link":
            world.cut(b, c)
        chance, before = world.chance("arrivals"), 0
        for number in range(1, 9):
            calls = []
            for pod in chance.sample([b, c] if trouble == "a cut link" else [a, b, c, b], 2):
                calls.append(world.send(pod, "restart", key=f"key-{number}"))
                world.wait(chance.choice((0, 0.001, 0.003)))
            obeyed = [call.body["id"] for call in finish(world, *calls) if call.status == 200]
            on_record = restarts(world)
            assert len(set(obeyed)) <= 1 and len(on_record) - before == len(set(obeyed))
            before = len(on_record)
            assert trouble == "a cut link" or len(obeyed) == 2


def test_a_repeat_is_refused_while_the_member_that_ran_it_is_away():
    with World(Shape()) as world:
        a, b, c = world.start()
        first = world.call(b, "restart", key="k")
        b.kill()
        c.kill()
        c.start()
        world.wait(5)
        world.cut(a, c)
        for call in (world.call(c, "restart", key="k"), read(world, a, f"/operations/{first.body['id']}")):
            assert (call.status, call.error["code"]) == (409, "member_unreachable")
        world.mend(a, c)
        b.start()
        world.wait_until(world.is_whole)
        assert world.call(c, "restart", key="k").body == first.body
        assert restarts(world) == [b.name]


def test_a_key_whose_call_was_refused_is_free_again():
    with World(Shape()) as world:
        _, b, c = world.start()
        assert world.call(b, "restart", key="k", expectedTimeLineID=9).error["code"] == "timeline_changed"
        world.wait(1)
        b.kill()
        assert world.call(c, "restart", key="k").status == 200


def test_a_member_without_the_routes_for_keys_is_forwarded_to_and_its_key_is_found():
    with World(Shape()) as world:
        a, b, c = world.start()
        first = world.call(b, "restart", key="k", member=b.name)
        run_as_first_release(b)
        assert world.call(c, "restart", key="k").body == first.body
        assert world.call(c, "fence", key="k").error["code"] == "key_reused"
        assert world.call(c, "restart", key="another").status == 200
        assert world.call(a, "restart", member=b.name, forward=True).status == 200
        assert sorted(restarts(world)) == sorted([b.name, b.name, c.name])
