"""pgbench through two poolers, while the cluster goes through every kind of planned change. `-s` prints the waits."""

import signal
import statistics
import subprocess
import time
from collections import defaultdict

from tests.harness.pooler import APP_PASSWORD, FOR_POOLERS, Pooler
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import PATIENCE

SWITCHOVERS = 20
CLIENTS_EACH = 4
LOAD_BETWEEN_CHANGES_SECONDS = 1


def pgbench(pooler, *arguments):
    argv = [postgres_bindir() / "pgbench", "-h", "127.0.0.1", "-p", str(pooler.pgport), "-U", "app", *arguments, "app"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(argv, env={"PGPASSWORD": APP_PASSWORD}, cwd=pooler.directory, **output)


def transactions(poolers):
    """When each ended, and how many seconds it took."""
    for log in (log for pooler in poolers for log in pooler.directory.glob("pgbench_log.*")):
        for _, _, microseconds, _, second, fraction in map(str.split, log.read_text().splitlines()):
            yield int(second) + int(fraction) / 1e6, int(microseconds) / 1e6


def test_no_transaction_fails_and_no_connection_is_lost(cluster, namespace):
    settings = {"PGPOD_SYNCHRONOUS_REPLICAS": "1", "PGPOD_LEASE_DURATION": "10s"}
    members = cluster.launch(cluster.plan_with_lease(namespace, 3, **settings, **FOR_POOLERS))
    poolers = [Pooler(cluster, members[0].address, f"pooler-{n}").start().wait_ready() for n in range(2)]
    assert pgbench(poolers[0], "--initialize", "--scale=2").wait(PATIENCE) == 0
    runs = [pgbench(pooler, "--no-vacuum", f"--client={CLIENTS_EACH}", "--time=3600", "--log") for pooler in poolers]
    cluster.cleanups.callback(lambda: [run.kill() for run in runs])
    periods = defaultdict(list)

    def during(kind, change):
        began = time.time()
        change()
        cluster.settle()
        time.sleep(LOAD_BETWEEN_CHANGES_SECONDS)
        periods[kind].append((began, time.time()))

    def replace(member):
        assert member.stop() == 0
        member.start()

    during("warming up", lambda: None)
    during("no change", lambda: time.sleep(5))
    for _ in range(SWITCHOVERS):
        during("switchover", lambda: cluster.settle().post("/cluster/switchover").ok())
    during("cluster restart", lambda: members[0].post("/cluster/restart").ok())
    for member in sorted(members, key=lambda member: not member.status()["isPrimary"]):
        during("rolling update", lambda member=member: replace(member))

    for run in runs:
        assert run.poll() is None, run.stdout.read()
        # This is how pgbench's own timer ends it.
        run.send_signal(signal.SIGALRM)
    for run in runs:
        said = run.communicate(timeout=PATIENCE)[0]
        assert run.returncode == 0 and "abort" not in said and "error" not in said, said
    done = list(transactions(poolers))
    assert poolers[0].value("select count(*) from pgbench_history") == len(done)
    assert poolers[0].metric("pgpod_pooler_pauses_total") >= SWITCHOVERS + 2
    assert not [member for member in members if "not waiting over" in member.logs()]

    print(f"\n{len(done)} transactions, none failed; the median took {statistics.median(s for _, s in done):.3f} s")
    for kind, spans in list(periods.items())[1:]:
        longest = [max(seconds for at, seconds in done if began <= at <= ended) for began, ended in spans]
        print(f"{kind}: the longest of each took {statistics.median(longest):.2f} s, and at most {max(longest):.2f} s")
