"""When `PGPOD_ON_ROLE_CHANGE` runs, and with which role."""

import asyncio

import pytest

from agent.host.role_hook import RoleHook
from agent.system.children import Finished
from tests.simulation.world import Shape, World


class Command:
    """Stands in for the agent's children."""

    def __init__(self, pod, seconds=0):
        self.roles, self.code, self.is_running, self._seconds = [], 0, False, seconds
        hook = RoleHook("hook", pod.process.api._member, self)
        pod.process.loop.create_task(hook.task.run())

    async def run(self, argv, *, timeout, env):
        assert not self.is_running and env["AWS_SECRET_ACCESS_KEY"] is None
        self.is_running = True
        await asyncio.sleep(self._seconds)
        self.is_running = False
        self.roles.append(env["PGPOD_ROLE"])
        return Finished("sh", self.code, "")


@pytest.fixture(autouse=True)
def secret_in_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hidden")


@pytest.mark.parametrize("control_plane", ["kubernetes", "none", "operator"])
def test_quick_changes_are_run_in_order_and_a_restart_is_none(control_plane):
    with World(Shape(control_plane=control_plane)) as world:
        a, b, c = pods = world.start()
        commands = [Command(pod, seconds=10) for pod in pods]
        for operation, body in (("restart", {}), *(("switchover", {"candidate": new.name}) for new in (b, a))):
            assert world.call(a, operation, **body).status == 200
            world.wait_until(world.is_whole)
        assert world.call(c, "restart").status == 200
        assert [command.roles for command in commands] == [[], [], []]
        world.wait(35)
        assert [" ".join(command.roles) for command in commands] == [
            "primary replica primary",
            "replica primary replica",
            "replica",
        ]


def test_a_failover_is_a_change_for_both_and_a_failure_is_shown_until_a_success():
    with World(Shape(synchronous=1)) as world:
        old, *replicas = pods = world.start()
        commands = {pod: Command(pod) for pod in pods}
        commands[old].code = 3
        world.wait(11)
        assert [warning["code"] for warning in world.status(old)["warnings"]] == ["role_hook_failed"]
        commands[old].code = 0
        world.isolate(old)
        world.wait_until(lambda: world.primary in replicas, 15)
        world.isolate(old, is_cut=False)
        world.wait_until(world.is_whole)
        assert (commands[old].roles, commands[world.primary].roles) == (["primary", "replica"], ["replica", "primary"])
        assert world.status(old)["warnings"] == []
