"""The primary keeps declared roles, databases and extensions."""

import json

import pytest

from tests.harness.outside import Volume, can_log_in
from tests.harness.waiting import until

ODD = "o'dd\" %s {} ; -- ü=\\"
PASSWORDS = "first 'secret' \\ %s ü", "second-secret", "third-secret"
CATALOGS = """
select xmin::text, oid from pg_authid union all select xmin::text, oid from pg_database
union all select xmin::text, roleid from pg_auth_members order by 2, 1
"""
PARENTS = "select pg_get_userbyid(roleid) from pg_auth_members where pg_get_userbyid(member) = %s order by 1"


def failures(member):
    return [warning["message"] for warning in member.status()["warnings"] if warning["code"] == "not_as_declared"]


@pytest.mark.core
def test_declarations_are_kept_through_edits_faults_and_a_change_of_primary(cluster):
    secret = Volume(cluster.root / "secret", password=PASSWORDS[0])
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
    a, b = cluster.plan(2, PGPOD_CONFIG=volume["file"], PGPOD_SYNCHRONOUS_REPLICAS=1)
    cluster.launch([a, b])
    until(lambda: len(failures(a)) == 3, "each entry that failed has a warning")
    assert all(word in message for word, message in zip(("nobody", "lost", "absent"), failures(a), strict=True))
    assert a.sql(PARENTS, [ODD]) == [("pg_monitor",), ("readers",)]
    assert a.value("select cube(1)::text", user=ODD, password=PASSWORDS[0], dbname=ODD) == "(1)"
    assert a.value("select extnamespace::regnamespace::text from pg_extension where extname = 'cube'", dbname=ODD) == (
        "public"
    )

    before = a.sql(CATALOGS)
    a.post("/pg/reload").ok()
    volume.update(file=json.dumps(declared | {"roles": {"fine": None, "postgres": {"login": False}}}))
    assert "roles.postgres" in a.post("/pg/reload").message
    assert a.sql(CATALOGS) == before

    role |= {"member_of": ["readers"], "inherit": False, "createdb": True}
    volume.update(file=json.dumps(declared | {"roles": {ODD: role}, "databases": {}}))
    assert a.post("/pg/reload").ok()["result"]["applied"] == ["databases", "roles"]
    assert a.sql(PARENTS, [ODD]) == [("readers",)] and not failures(a)
    assert not a.value("select pg_has_role(%s, 'readers', 'usage')", [ODD])
    assert a.value("select count(*) from pg_database where datname = %s", [ODD]) == 1

    # The new primary has no replica to confirm its commits.
    b.post("/pg/reload").ok()
    a.post("/cluster/switchover").ok()
    a.kill()
    secret.update(password=PASSWORDS[1])
    until(lambda: can_log_in(b, ODD, PASSWORDS[1]), "the new primary applies a rotated password")

    with b.connect(autocommit=False) as holder:
        holder.execute("lock table pg_authid in share mode")
        secret.update(password=PASSWORDS[2])
        until(lambda: any("lock timeout" in message for message in failures(b)), "the statement has failed")
        holder.rollback()
    b.post("/pg/reload").ok()
    assert can_log_in(b, ODD, PASSWORDS[2]) and not failures(b)
    logs = a.logs() + b.logs()
    assert not any(text in logs for text in ("first 'secret'", *PASSWORDS[1:], "SCRAM-SHA-256$", 'alter role \\"o'))
