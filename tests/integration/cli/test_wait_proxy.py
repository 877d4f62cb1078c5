"""`pgpod wait-proxy` and the gate by URL, against a real Envoy on free ports. Needs no root."""

import os
import signal
import subprocess
import urllib.error
import urllib.request

import pytest

from tests.harness.daemon import Daemon
from tests.harness.envoy import Envoy
from tests.harness.mesh import PGPOD
from tests.harness.ports import free_port


class Sidecar(Envoy):
    def __init__(self, directory):
        port = free_port()
        super().__init__(directory, port, [], [])
        self.url = f"http://127.0.0.1:{port}"
        self.env = {
            "PATH": os.environ["PATH"],
            "PGPOD_PROXY": f"{self.url}/ready",
            "PGPOD_PROXY_QUIT_URL": f"{self.url}/quitquitquit",
        }
        self.wait_until(self._answers, "Envoy's admin port answers")

    def _answers(self):
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/stats", timeout=5)
        except urllib.error.URLError:
            return None

    def wait_proxy(self, *arguments, stdin="", **env):
        argv = [PGPOD, "wait-proxy", *arguments]
        return subprocess.run(argv, env=self.env | env, input=stdin, capture_output=True, text=True, timeout=60)

    def has_quit(self):
        return self.process.wait(30) == 0


@pytest.fixture
def sidecar(tmp_path_factory):
    made = Sidecar(tmp_path_factory.mktemp("envoy"))
    yield made
    made.kill()


def test_the_command_runs_only_once_the_proxy_is_ready(sidecar, tmp_path):
    job = Daemon([PGPOD, "wait-proxy", "--", "touch", tmp_path / "ran"], tmp_path / "log", env=sidecar.env)
    job.wait_until(lambda: "it answers 503" in job.output(), "the wait is reported")
    assert not (tmp_path / "ran").exists()

    sidecar.release()

    assert job.process.wait(30) == 0
    assert (tmp_path / "ran").exists()
    assert sidecar.is_running


@pytest.mark.parametrize("flags", [[], ["--quit"]])
def test_the_command_keeps_its_streams_arguments_and_variables(sidecar, flags):
    sidecar.release()
    script = 'cat; echo "$1 $PGPORT $PGPOD_TYPO"; exit 3'

    done = sidecar.wait_proxy(*flags, "sh", "-c", script, "sh", "--quit $x", stdin="in\n", PGPORT="?", PGPOD_TYPO="!")

    assert (done.returncode, done.stdout) == (3, "in\n--quit $x ? !\n")


@pytest.mark.parametrize(
    ("command", "code"),
    [(["true"], 0), (["sh", "-c", "kill -KILL $$"], 137), (["no-such-program"], 127), ([os.devnull], 126)],
)
def test_the_sidecar_is_stopped_however_the_command_ends(sidecar, command, code):
    sidecar.release()

    assert sidecar.wait_proxy("--quit", "--", *command).returncode == code
    assert sidecar.has_quit()


def test_a_proxy_that_is_not_ready_in_time_is_exit_69_and_is_stopped(sidecar):
    done = sidecar.wait_proxy("--quit", "--", "echo", "ran", PGPOD_PROXY_TIMEOUT="300ms")

    assert (done.returncode, done.stdout) == (69, "")
    assert "PGPOD_PROXY_TIMEOUT" in done.stderr
    assert sidecar.has_quit()


def test_a_broken_settings_file_does_not_keep_a_job_from_ending(sidecar, tmp_path):
    (tmp_path / "pgpod.yaml").write_text("proxy_timeot: 5s\n")

    done = sidecar.wait_proxy("--quit", "--", "true", PGPOD_CONFIG=str(tmp_path / "pgpod.yaml"))

    assert done.returncode == 2
    assert "proxy_timeout" in done.stderr
    assert sidecar.has_quit()


def test_a_proxy_that_will_not_stop_is_reported_and_the_code_is_still_the_commands(sidecar):
    sidecar.release()

    done = sidecar.wait_proxy("--quit", "--", "true", PGPOD_PROXY_QUIT_URL=f"{sidecar.url}/elsewhere")

    assert done.returncode == 0
    assert "left running" in done.stderr
    assert "404" in done.stderr


@pytest.mark.parametrize(("is_ready", "words", "code"), [(False, "it answers 503", 143), (True, "working", 5)])
def test_sigterm_ends_the_wait_or_reaches_the_command(sidecar, tmp_path, is_ready, words, code):
    if is_ready:
        sidecar.release()
    script = "trap 'exit 5' TERM; echo working; while :; do sleep 0.05; done"
    job = Daemon([PGPOD, "wait-proxy", "--quit", "--", "sh", "-c", script], tmp_path / "log", env=sidecar.env)
    job.wait_until(lambda: words in job.output(), words)

    job.process.send_signal(signal.SIGTERM)

    assert job.process.wait(30) == code
    assert sidecar.has_quit()
