"""Real consumers of logical slots, and what the members say of those slots."""

import re
import subprocess
from pathlib import Path

from agent.postgres.programs import programs_in
from tests.harness.member import PASSWORD
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import until


def with_failover_slots():
    """The settings of a member that keeps slots, on the version under test if that can."""
    bindir = Path(postgres_bindir())
    return {
        "PGPOD_LOGICAL_SLOTS": "failover",
        "PGPOD_BINDIR": bindir if programs_in(bindir).major >= 17 else postgres_bindir(18),
    }


def to_primary(members):
    hosts, ports = ",".join("127.0.0.1" for _ in members), ",".join(str(member.pgport) for member in members)
    return (
        f"host={hosts} port={ports} user=postgres password={PASSWORD} dbname=postgres connect_timeout=2 "
        "target_session_attrs=primary"
    )


def create_slot(member, name, *, failover=True):
    option = ", false, false, true" if failover else ""
    member.sql(f"select pg_create_logical_replication_slot(%s, 'test_decoding'{option})", [name])


def read_slot(member, name):
    """The IDs that were inserted into the table t since the last call."""
    rows = member.sql("select data from pg_logical_slot_get_changes(%s, null, null)", [name])
    return inserted_ids("\n".join(data for (data,) in rows))


def inserted_ids(text):
    return {int(number) for number in re.findall(r"public\.t: INSERT: id\[integer\]:(\d+)", text)}


def usable_copies(member):
    query = "select slot_name from pg_replication_slots where synced and not temporary and invalidation_reason is null"
    return {name for (name,) in member.sql(query)}


def slot_warnings(status_or_operation, code="logical_slot"):
    return [warning["message"] for warning in status_or_operation["warnings"] if warning["code"].startswith(code)]


def until_protected(primary, replicas, *names, read=lambda: None):
    def is_protected():
        read()
        return all(usable_copies(r) >= set(names) for r in replicas) and not slot_warnings(primary.status())

    until(is_protected, lambda: f"every replica has {names}: {slot_warnings(primary.status())}")


class Receiver:
    """pg_recvlogical, which reconnects by itself."""

    def __init__(self, cluster, members, slot):
        self._file = cluster.root / f"{slot}.changes"
        self._file.touch()
        program = Path(members[0].env["PGPOD_BINDIR"], "pg_recvlogical")
        argv = [program, "-d", to_primary(members), "-S", slot, "--start", "-F", "1", "-s", "1", "-f", self._file]
        self.process = process = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
        cluster.cleanups.callback(process.wait)
        cluster.cleanups.callback(process.kill)

    def ids(self):
        return inserted_ids(self._file.read_text())


class Subscriber:
    """A lone member that subscribes to the table t."""

    def __init__(self, cluster, members, slot):
        self.member = cluster.add("subscriber", PGPOD_BINDIR=members[0].env["PGPOD_BINDIR"]).start().wait_ready()
        members[0].sql("create publication everything for table t")
        self.member.sql("create table t (id int primary key)")
        self.member.sql(
            f"create subscription {slot} connection '{to_primary(members)}' publication everything with (failover)"
        )

    def ids(self):
        return {number for (number,) in self.member.sql("select id from t")}
