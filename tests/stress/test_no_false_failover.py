"""Fast failover must not take a busy primary for a dead one."""

import os
import re
import subprocess

from tests.harness.fast_failover import form
from tests.harness.member import PASSWORD
from tests.harness.tools import postgres_bindir

SECONDS = int(os.environ.get("SATURATION_SECONDS", 600))


def test_pgbench_that_saturates_the_machine_causes_no_failover(cluster, namespace):
    members = primary, *_ = form(cluster, namespace)
    login = ["--host=127.0.0.1", f"--port={primary.pgport}", "--username=postgres", "postgres"]

    def pgbench(*arguments):
        argv, environment = [postgres_bindir() / "pgbench", *arguments, *login], {"PGPASSWORD": PASSWORD}
        finished = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=SECONDS + 300)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    pgbench("--initialize", "--scale=20")
    cores = len(os.sched_getaffinity(0))
    report = pgbench(f"--client={min(16 * cores, 80)}", f"--jobs={cores}", f"--time={SECONDS}")
    logs = "".join(member.logs() for member in members)
    rate = re.search(r"tps = (\d+)", report)[1]
    silences, votes = logs.count("has answered for"), logs.count("detaching from")
    print(f"\n{rate} transactions a second, load {os.getloadavg()[0]:.0f}; {silences} silences, {votes} detachments")
    assert cluster.settle() is primary
    assert [change["kind"] for change in primary.get("/cluster/history").body["changes"]] == ["bootstrap"]
