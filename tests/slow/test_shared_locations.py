"""A second server on one machine, with its source's names and its source's paths."""

import pytest

from agent.postgres import locations
from agent.postgres.data_directory import major_version
from agent.postgres.layout import Layout
from agent.system.account import Account
from agent.wire.errors import OperationalError
from tests.harness.archive import archiving, first_backup
from tests.harness.lived_in import make_directory


def test_the_wal_of_a_running_namesake_is_left_alone(cluster):
    wal, archive = cluster.root / "wal", cluster.root / "archive"
    a = cluster.lone(PGPOD_WAL_DIR=wal, **archiving(archive))
    first_backup(a)
    twin = cluster.add("twin", PGPOD_WAL_DIR=wal, PGPOD_RESTORE_FROM=archive)
    twin.env["PGPOD_NAME"] = a.env["PGPOD_NAME"]
    assert "is used by a running PostgreSQL" in twin.start().wait_for(phase="failed")["reason"]
    assert list(wal.glob("00000001*")) and not list(wal.glob("pgsql_tmp.pgpod/data-*"))


def test_the_tablespace_of_a_running_namesake_is_left_alone(cluster):
    space = make_directory(cluster.root / "space")
    a = cluster.lone()
    a.sql(f"create tablespace fast location '{space}'")
    a.sql("create table t tablespace fast as select 1 as n")
    twin = Layout(cluster.root / "twin", a.state, cluster.root / "run", Account.for_data(a.pgdata), member="a of pgpod")
    locations.mark_as_used(twin, space)
    with pytest.raises(OperationalError, match="is used by a running PostgreSQL"):
        locations.stage_tablespace(twin, space, major_version(a.pgdata))
    assert a.value("select n from t") == 1
