"""The agent's own roles are mended without a restart or a reload."""

from tests.harness.waiting import until


def test_a_replica_streams_again_after_its_role_was_locked_out(cluster):
    a, b = cluster.form(2)
    for change in ("nologin noreplication", "password 'other'"):
        a.sql(f"alter role pgpod_replication {change}")
        a.sql("select pg_terminate_backend(pid, 5000) from pg_stat_replication")
        position = a.value("select pg_logical_emit_message(true, 'test', '')::text")
        until(lambda at=position: b.value("select pg_last_wal_replay_lsn() >= %s::pg_lsn", [at]), "the replica follows")
