"""A tablespace's volume goes away under running servers."""

from tests.harness.archive import SMALL_SEGMENTS
from tests.harness.lived_in import give_own_volume
from tests.harness.waiting import until


def test_a_replica_stops_and_a_primary_warns(cluster):
    space = cluster.root / "space"
    a, b = cluster.plan(2, **SMALL_SEGMENTS)
    volumes = {member: give_own_volume(member, space) for member in (a, b)}
    cluster.launch([a, b])
    a.sql(f"create tablespace fast location '{space}'")
    a.sql("create table t tablespace fast as select 1 as n")
    until(lambda: b.value("select to_regclass('t')"), "the table arrives")
    files = {member: next(volumes[member].glob("PG_*")) for member in (a, b)}
    for member in (a, b):
        files[member].rename(member.directory / "away")

    assert "lost its files" in b.wait_for(phase="failed")["reason"]
    a.wait_for(isPrimary=True, warnings=lambda found: "tablespace_missing" in str(found))
    for member in (a, b):
        (member.directory / "away").rename(files[member])
    assert cluster.settle() is a and b.value("select n from t") == 1

    # Too shortly before a switchover for the replica to have noticed.
    files[b].rename(b.directory / "away")
    assert b.post("/pg/promote", {"force": True}).status >= 400
    assert a.post("/cluster/switchover").status >= 400
    b.wait_for(phase="failed", isPrimary=False)
    a.wait_for(isPrimary=True)
    assert a.value("select n from t") == 1
