"""Sources of standby clusters that pgpod does not run, and a second site that follows one."""

import signal
import subprocess

from agent.postgres.roles import FUNCTIONS_FOR_REWIND
from agent.system.account import Account
from tests.harness.daemon import Daemon
from tests.harness.member import PASSWORD, REPLICATION_PASSWORD, Member
from tests.harness.waiting import PATIENCE, until

REPLICATOR_PASSWORD = "the source's secret"
LOGIN = "user=replicator password='the source\\'s secret'"
_HBA = """local all all trust
host all postgres 127.0.0.1/32 scram-sha-256
host replication,postgres replicator 127.0.0.1/32 scram-sha-256
"""


def as_postgres(directory):
    """Options of `subprocess` for a program that refuses to run as root."""
    account = Account.for_data(directory)
    return {"user": account.uid, "group": account.gid, "extra_groups": []} if account.is_other_user else {}


class PlainPostgres(Member):
    """PostgreSQL with no agent, and none of pgpod's roles. It has a member's `sql`, `value` and `kill`."""

    def __init__(self, cluster, name, **env):
        super().__init__(cluster.root, name, **env)
        Account.for_data(self.directory).own(self.directory)
        cluster.cleanups.callback(self.kill)

    def run(self, program, *arguments, **options):
        argv = [f"{self.env['PGPOD_BINDIR']}/{program}", *map(str, arguments)]
        options |= as_postgres(self.directory)
        done = subprocess.run(argv, cwd="/", capture_output=True, text=True, timeout=PATIENCE, **options)
        assert done.returncode == 0, done.stderr

    def create(self, *, may_rewind=True):
        self.run("initdb", "-D", self.pgdata, "-U", "postgres", "--no-sync", "--data-checksums", "--wal-segsize=1")
        (self.pgdata / "pg_hba.conf").write_text(_HBA.replace("scram-sha-256", "trust", 1))
        self.start().sql(f"alter role postgres password '{PASSWORD}'")
        self.sql(f"create role replicator login replication password $${REPLICATOR_PASSWORD}$$")
        for function in FUNCTIONS_FOR_REWIND if may_rewind else ():
            self.sql(f"grant execute on function {function} to replicator")
        self.sql("create table notes (note text)")
        self.set_hba(_HBA)
        return self

    def set_hba(self, text):
        (self.pgdata / "pg_hba.conf").write_text(text)
        self.sql("select pg_reload_conf()")

    def copy(self, primary):
        self.run("pg_basebackup", "-D", self.pgdata, "-R", "--checkpoint=fast", "--no-sync", "-d", source_of(primary))
        return self.start()

    def start(self):
        argv = [f"{self.env['PGPOD_BINDIR']}/postgres", "-D", self.pgdata, "-p", self.pgport, "-k", ""]
        argv += ["-c", "wal_keep_size=64MB"]
        self.process = Daemon(argv, self._log, cwd="/", **as_postgres(self.directory)).process
        until(lambda: self.value("select true"), f"{self.name} answers")
        return self

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(PATIENCE)

    def kill(self):
        until(lambda: not self.signal_postgres(signal.SIGKILL), f"{self.name} is gone")
        if self.process:
            self.process.wait(PATIENCE)

    def promote(self):
        self.sql("select pg_promote(); checkpoint")


def source_of(*servers, login=LOGIN):
    ports = ",".join(str(server.pgport) for server in servers)
    return f"host={','.join(['127.0.0.1'] * len(servers))} port={ports} {login}"


def pgpod_source(*members):
    return source_of(*members, login=f"user=pgpod_replication password={REPLICATION_PASSWORD}")


def plan_site(cluster, names, source, namespace=None, **env):
    """Members of one more cluster, not started. With a namespace they have the Lease."""
    env = {"PGPOD_REPLICATION_PASSWORD": REPLICATION_PASSWORD, "PGPOD_LEASE_DURATION": "4s"} | env
    members = [cluster.add(name, **((namespace.add_pod(name) if namespace else {}) | env)) for name in names]
    for member in members:
        member.env["PGPOD_STANDBY_OF"] = source
        if not namespace:
            peers = ",".join(other.address for other in members)
            member.env |= {"PGPOD_PRIMARY": members[0].address, "PGPOD_PEERS": peers, "PGPOD_CLUSTER": f"site-{names}"}
    return members


def settle_standby(members):
    """Waits for one leader that follows the source, with all the others streaming from it. Returns it first."""
    seen = {}

    def find_leader():
        for member in members:
            assert member.is_running, f"{member.name} exited:\n{member.tail()}"
            seen[member] = member.status()
        leaders = [member for member in members if seen[member]["isStandbyLeader"]]
        if len(leaders) != 1 or any(status["reason"] or not status["isPodReady"] for status in seen.values()):
            return None
        top = seen[leaders[0]]
        streaming = {one["applicationName"] for one in top["replicationInfo"] if one["state"] == "streaming"}
        is_level = all(status["timeLineID"] == top["timeLineID"] for status in seen.values())
        is_whole = streaming >= {member.name for member in members} - {top["name"]}
        return is_level and is_whole and top["lagBytes"] is not None and leaders[0]

    def describe():
        keys = ("phase", "isStandbyLeader", "timeLineID", "isWalReceiverActive", "reason")
        return f"one standby leader, and the rest streaming: { ({m: [s[k] for k in keys] for m, s in seen.items()}) }"

    leader = until(find_leader, describe)
    return [leader, *(member for member in members if member is not leader)]


def launch_standby(members):
    return settle_standby([member.start() for member in members])


def notes(server):
    return {note for (note,) in server.sql("select note from notes")}


def check_arrives(writer, note, *followers):
    writer.sql("insert into notes values (%s)", [note])
    for follower in followers:
        until(lambda follower=follower: note in notes(follower), f"{note!r} reaches {follower}")
