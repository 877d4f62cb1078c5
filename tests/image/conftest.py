import json
import secrets
import time

import pytest

from tests.harness.podman import IMAGE, base_image, build_image, podman, podman_run


class Container:
    def __init__(self, *arguments):
        self.name = f"pgpod-test-{secrets.token_hex(4)}"
        self._arguments = arguments

    def create(self):
        podman_run("--detach", "--name", self.name, *self._arguments)

    def run(self, *command, check=True):
        return podman("exec", self.name, *command, check=check)

    def sql(self, query, *login):
        return self.run("psql", "-XAtq", *(login or ("-U", "postgres")), "-c", query).stdout.strip()

    def logs(self):
        done = podman("logs", self.name, check=False)
        return done.stdout + done.stderr

    def state(self):
        return json.loads(podman("inspect", self.name).stdout)[0]["State"]

    def wait_until(self, condition, what):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.state()["Running"] and time.monotonic() < deadline, f"waited in vain: {what}"
            time.sleep(0.1)

    def wait_until_healthy(self):
        self.wait_until(lambda: not podman("healthcheck", "run", self.name, check=False).returncode, "HEALTHCHECK")
        return self

    def stop(self):
        """With the image's own STOPSIGNAL. Returns the exit code."""
        podman("stop", "--time=30", self.name)
        return self.state()["ExitCode"]


@pytest.fixture(scope="session")
def base():
    return base_image()


@pytest.fixture(scope="session")
def image(base):
    build_image(base)
    return IMAGE


@pytest.fixture
def start():
    """Takes the arguments of `podman run`."""
    started = []

    def start_container(*arguments):
        started.append(container := Container(*arguments))
        container.create()
        return container

    yield start_container
    # podman keeps a container whose network a later one shares.
    for container in reversed(started):
        print(container.logs())
        podman("rm", "--force", "--volumes", "--time=0", container.name, check=False)
