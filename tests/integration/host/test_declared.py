"""The primary keeps declared roles, databases and extensions."""

import json

import pytest

from tests.harness.outside import Volume
from tests.harness.waiting import until

ODD = "o'dd\" %s {} ; -- ü=\\"
PASSWORD = "first 'secret' \\ %s ü"
CATALOGS = """
select xmin::text, oid from pg_authid union all select xmin::text, oid from pg_database
union all select xmin::text, roleid from pg_auth_members order by 2, 1
"""
PARENTS = "select pg_get_userbyid(roleid) from pg_auth_members where pg_get_userbyid(member) = %s order by 1"


def failures(member):
    return [warning["message"] for warning in member.status()["warnings"] if warning["code"] == "not_as_declared"]


@pytest.mark.core
def test_declarations_are_kept_through_edits_and_entries_that_fail(cluster):
    secret = Volume(cluster.root / "secret", password=PASSWORD)
    role = {
        "password_file": str(secret["password"]),
        "member_of": ["nobody", "readers", "pg_monitor"],
        "connection_limit": -1,
        "valid_until": "2999-01-01T00:00:00+02:00",
    }
    declared = {
        "parameters": {"log_statement": "all", "log_transaction_sample_rate": "1"},
        "roles": {ODD: role, "readers": None},
        "databases": {"lost": {"owner": "nobody"}, ODD: {"owner": ODD, "extensions": ["absent", "earthdistance"]}},
    }
    volume = Volume(cluster.root / "settings", file=json.dumps(declared))
    member = cluster.lone(PGPOD_CONFIG=volume["file"])
    until(lambda: len(failures(member)) == 3, "each entry that failed has a warning")
    assert all(word in message for word, message in zip(("nobody", "lost", "absent"), failures(member), strict=True))
    assert member.sql(PARENTS, [ODD]) == [("pg_monitor",), ("readers",)]
    assert member.value("select cube(1)::text", user=ODD, password=PASSWORD, dbname=ODD) == "(1)"
    assert member.value(
        "select extnamespace::regnamespace::text from pg_extension where extname = 'cube'", dbname=ODD
    ) == ("public")

    before = member.sql(CATALOGS)
    member.post("/pg/reload").ok()
    volume.update(file=json.dumps(declared | {"roles": {"fine": None, "postgres": {"login": False}}}))
    assert "roles.postgres" in member.post("/pg/reload").message
    assert member.sql(CATALOGS) == before

    role |= {"member_of": ["readers"], "inherit": False, "createdb": True}
    volume.update(file=json.dumps(declared | {"roles": {ODD: role}, "databases": {}}))
    assert member.post("/pg/reload").ok()["result"]["applied"] == ["databases", "roles"]
    assert member.sql(PARENTS, [ODD]) == [("readers",)] and not failures(member)
    assert not member.value("select pg_has_role(%s, 'readers', 'usage')", [ODD])
    assert member.value("select count(*) from pg_database where datname = %s", [ODD]) == 1
    assert not any(text in member.logs() for text in ("first 'secret'", "SCRAM-SHA-256$"))
