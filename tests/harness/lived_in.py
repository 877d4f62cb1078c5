"""Members like those in production: with separate volumes, a non-English locale, and a much-used database."""

import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from agent.system.account import Account
from tests.harness.member import PASSWORD
from tests.harness.tools import need_root, postgres_bindir, program
from tests.harness.waiting import PATIENCE, until


def make_directory(path):
    Account.for_data(path).make_directory(path)
    return path


def give_own_volume(member, place):
    """Each member sees another directory at `place`, as pods do. Returns this member's, as the test sees it."""
    need_root()
    place.mkdir(exist_ok=True)
    own = make_directory(member.directory / place.name)
    # As on a new ext4 volume, it belongs to root and nobody else can read it.
    (own / "lost+found").mkdir(0o700)
    script = 'mount --bind "$0" "$1" && shift && exec "$@"'
    member.wrapper = [*member.wrapper, program("unshare"), "--mount", "sh", "-c", script, own, place]
    return own


@contextmanager
def writes_that_are_lost(old, new):
    """What `old` writes in this block never reaches `new`. Afterwards `old` is dead, and `new` is the primary."""
    new.post("/pg/fence").ok()
    yield
    old.kill()
    new.post("/pg/unfence").ok()
    new.post("/pg/promote", {"force": True}).ok()


def german_locale(directory):
    """Returns the variables that select a German locale.

    It is compiled into `directory`, since few machines have it.
    """
    directory.mkdir(0o755)
    if not Path("/usr/share/i18n/locales/de_DE").exists():
        # Installing locale-gen also installs the locales' sources.
        program("locale-gen")
    argv = [program("localedef"), "-i", "de_DE", "-f", "ISO-8859-1", directory / "de_DE"]
    subprocess.run(argv, check=True, timeout=120)
    return {"LOCPATH": directory, "LC_ALL": "de_DE"}


_SETTINGS = """
max_connections = 120
max_prepared_transactions = 5
min_wal_size = 8MB
max_wal_size = 16MB
wal_keep_size = 8MB
work_mem = 7MB
"""
_HARDENING = """
revoke connect on database postgres, shop from public;
grant connect on database shop to clerk;
create role intern login password 'intern';
alter table published owner to clerk;
alter role postgres set role = clerk;
alter role all set search_path = 'nowhere';
alter database postgres set default_transaction_read_only = on;
alter database postgres set idle_session_timeout = '1s';
"""
_AS_SUPERUSER = "-c role=none -c search_path=public -c statement_timeout=60s"
_BALANCES = """
select (select sum(abalance) from pgbench_accounts), (select sum(bbalance) from pgbench_branches),
       (select coalesce(sum(delta), 0) from pgbench_history), (select count(*) from pgbench_history)
"""
_DATABASES = 10


class LivedIn:
    """Two members with an archive. The first runs and holds the database; the second is not started yet.

    It has a German locale and encoding, recycled WAL of 2 MB segments on a volume of its own, a tablespace, hardened
    roles, include files, a prepared transaction, a subscription to another server, and many databases.
    """

    def __init__(self, cluster, network):
        self._cluster = cluster
        self._wal, self._space, self._archive = (cluster.root / name for name in ("wal", "space", "archive"))
        self._env = german_locale(cluster.root / "locales") | {"PGPOD_WAL_DIR": self._wal, "POSTGRES_DB": "shop"}
        self.members = cluster.plan(
            2, network, PGPOD_ARCHIVE=self._archive, POSTGRES_INITDB_ARGS="--wal-segsize=2 --no-sync", **self._env
        )
        for member in self.members:
            self._give_volumes(member)
        first = self.members[0]
        del first.env["PGPOD_PEERS"]
        scripts = make_directory(first.env["PGPOD_INIT_DIR"])
        (scripts / "1.sh").write_text(
            f"""cd "$PGDATA"; mkdir conf.d; echo '{_SETTINGS}' > conf.d/tuning.conf
            echo "include_dir 'conf.d'" >> postgresql.conf
            echo 'host all intern all reject' >> pg_hba.conf"""
        )
        self._publisher = cluster.add("publisher", POSTGRES_INITDB_ARGS="--wal-segsize=1 --no-sync")
        self._publisher.arguments = ["-c", "wal_level=logical"]
        self._publisher.start()
        self._fill(first.start().wait_ready())

    def _give_volumes(self, member):
        for place in (self._wal, self._space):
            give_own_volume(member, place)

    def _fill(self, member):
        self.sql(member, "create role clerk login password 'clerk'; grant all on schema public to clerk")
        self.sql(member, f"create tablespace fast owner clerk location '{self._space}'")
        initialize = self._pgbench([member], "--initialize", "--quiet", "--tablespace=fast")
        subprocess.run(initialize, check=True, timeout=PATIENCE)
        strategy = "strategy file_copy" if member.value("show server_version_num") >= "150000" else ""
        for number in range(_DATABASES):
            self.sql(member, f'create database "Büro {number}" {strategy} {"tablespace fast" * (number % 2)}')
        self.sql(member, "create table promised (n int); create table published (n int primary key)")
        self.sql(member, "begin; insert into promised values (1); prepare transaction 'in doubt'")
        publisher = self._publisher.wait_ready()
        publisher.sql("create table published (n int primary key); create publication news for table published")
        self.publish(1)
        source = f"host=127.0.0.1 port={publisher.pgport} user=postgres password={PASSWORD} dbname=postgres"
        self.sql(member, f"create subscription news connection '{source}' publication news")
        is_synchronised = "select bool_and(srsubstate = 'r') from pg_subscription_rel"
        until(lambda: self.sql(member, is_synchronised) == [(True,)], "the subscription has its first rows")
        self.sql(member, _HARDENING)
        future = "select name from pg_ls_waldir() where name > pg_walfile_name(pg_current_wal_lsn()) and name ~ '^0'"
        until(
            lambda: self.sql(member, "select pg_switch_wal(); checkpoint") and len(self.sql(member, future)) > 1,
            "WAL is recycled",
        )

    def _pgbench(self, members, *arguments):
        ports = ",".join(str(member.pgport) for member in members)
        target = f"host={','.join(['127.0.0.1'] * len(members))} port={ports} target_session_attrs=read-write"
        login = "dbname=shop user=clerk password=clerk connect_timeout=2 options=-csearch_path=public"
        return [postgres_bindir() / "pgbench", *arguments, f"{target} {login}"]

    def sql(self, member, statement):
        return member.sql(statement, dbname="shop", options=_AS_SUPERUSER)

    def publish(self, number):
        self._publisher.sql("insert into published values (%s)", [number])

    def is_subscribed(self, member):
        return self.sql(member, "select subenabled from pg_subscription") == [(True,)]

    def load(self):
        return _Load(self, self._pgbench(self.members, "--no-vacuum", "--client=2", "--rate=100", "--time=3600"))

    def restored_copy(self):
        copy = self._cluster.add("copy", PGPOD_RESTORE_FROM=self._archive, **self._env)
        self._give_volumes(copy)
        return copy.start().wait_ready()

    def contents(self, member):
        return self.sql(member, _BALANCES) + self.sql(member, "select n from published order by n")

    def check(self, member):
        """Asserts that the member has all of the database's data, objects and settings."""
        [(accounts, branches, history, _)] = self.sql(member, _BALANCES)
        assert accounts == branches == history
        assert (member.pgdata / "pg_wal").readlink() == self._wal
        assert [link.readlink() for link in member.pgdata.glob("pg_tblspc/*")] == [self._space]
        settings = ("work_mem", "max_connections", "wal_segment_size", "lc_messages", "server_encoding")
        shown = self.sql(member, f"select {', '.join(f'current_setting({name!r})' for name in settings)}")
        assert shown == [("7MB", "120", "2MB", "de_DE", "LATIN1")]
        # A standby does not show its prepared transactions.
        shown = self.sql(member, "select gid from pg_prepared_xacts")
        assert shown == [("in doubt",)] or not member.status()["isPrimary"]
        assert self.sql(member, "select subname from pg_subscription") == [("news",)]
        assert self.sql(member, "select count(*) from pg_database where datname ~ '^Büro'") == [(_DATABASES,)]
        with pytest.raises(psycopg.OperationalError, match=r"pg_hba\.conf"):
            member.connect(user="intern", password="intern", dbname="shop")
        assert not member.status()["pendingRestartSettings"]
        assert 'pgpod_collector_success{collector="statistics"} 1' in member.get("/metrics").body


class _Load:
    """pgbench against whichever member takes writes, started again whenever it loses that one."""

    def __init__(self, database, argv):
        self._database = database
        self._argv = argv
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        while not self._stop.is_set():
            with subprocess.Popen(self._argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as pgbench:
                while not self._stop.wait(0.1) and pgbench.poll() is None:
                    pass
                pgbench.kill()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def wait_for_commits(self, member):
        def count():
            return self._database.sql(member, "select count(*) from pgbench_history")[0][0]

        before = count()
        until(lambda: count() > before + 20, f"pgbench commits on {member}")
