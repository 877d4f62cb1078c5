"""PostgreSQL's own statistics: each query, beside the metrics that its columns become.

Labels are limited to states, lock modes, databases, replicas and slots, so a client cannot create series at will.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from agent.metrics.page import PREFIX, Family, Page, family


@dataclass(frozen=True)
class View:
    source: str
    """What follows FROM."""
    labels: Mapping[str, str]
    """Each label, and the SQL that gives it."""
    columns: Sequence[tuple[str, Family]]
    majors: range

    @property
    def sql(self) -> str:
        """One JSON array for each row: the labels, then the values."""
        values = ", ".join([*self.labels.values(), *(expression for expression, _ in self.columns)])
        return f"SELECT json_agg(row) FROM (SELECT json_build_array({values}) AS row FROM {self.source}) AS rows"


def _view(source: str, *columns: tuple[str, str, str], since: int = 0, before: int = 1000, **labels: str) -> View:
    families = [(expression, family(name, help, *labels)) for name, expression, help in columns]
    return View(source, labels, families, range(since, before))


def _age(moment: str) -> str:
    return f"greatest(extract(epoch FROM clock_timestamp() - {moment}), 0)"


def _checkpoints(view: str, timed: str, requested: str, times: str, buffers: str, **majors: Any) -> View:
    return _view(
        view,
        ("checkpoints_timed_total", timed, "Checkpoints that fell due by checkpoint_timeout."),
        ("checkpoints_requested_total", requested, "Checkpoints asked for, or forced by max_wal_size."),
        ("checkpoint_write_seconds_total", f"{times}write_time / 1000", "Time that checkpoints spent writing."),
        ("checkpoint_sync_seconds_total", f"{times}sync_time / 1000", "Time that checkpoints spent syncing."),
        ("checkpoint_buffers_written_total", buffers, "Buffers written by checkpoints."),
        **majors,
    )


_OWN_POSITION = """CASE WHEN pg_is_in_recovery() THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())
    ELSE pg_current_wal_lsn() END"""
_IS_CLIENT = "backend_type = 'client backend'"
_STATES = "'active', 'idle', 'idle in transaction', 'idle in transaction (aborted)', 'fastpath function call'"

QUICK_VIEWS = (
    _view(
        "pg_postmaster_start_time() AS started",
        ("postgres_start_time_seconds", "extract(epoch FROM started)", "When PostgreSQL started."),
        ("connections_max", "current_setting('max_connections')::int", "The max_connections in force."),
        (
            "replayed_commit_timestamp_seconds",
            "CASE WHEN pg_is_in_recovery() THEN extract(epoch FROM pg_last_xact_replay_timestamp()) END",
            "When the last transaction that this replica replayed was committed.",
        ),
    ),
    _view(
        f"""unnest(ARRAY[{_STATES}]) AS known (state)
        LEFT JOIN pg_stat_get_activity(NULL) AS backend ON backend.state = known.state AND {_IS_CLIENT}
        GROUP BY known.state""",
        ("connections", "count(pid)", "Client connections, the agent's among them."),
        state="known.state",
    ),
    _view(
        "pg_stat_get_activity(NULL) WHERE pid <> pg_backend_pid()",
        (
            "longest_transaction_seconds",
            _age(f"min(xact_start) FILTER (WHERE {_IS_CLIENT})"),
            "The age of the oldest open transaction of a client.",
        ),
        (
            "synchronous_commit_waits",
            "count(*) FILTER (WHERE wait_event = 'SyncRep')",
            "Commits that wait for a synchronous replica.",
        ),
        (
            "autovacuum_workers",
            "count(*) FILTER (WHERE backend_type = 'autovacuum worker')",
            "Autovacuum workers that are running.",
        ),
    ),
    _view(
        "pg_locks",
        ("locks_held", "count(*) FILTER (WHERE granted)", "Locks that are held."),
        ("lock_waits", "count(*) FILTER (WHERE NOT granted)", "Sessions that wait for a lock."),
        ("longest_lock_wait_seconds", _age("min(waitstart)"), "How long the oldest of them has waited."),
    ),
    _view(
        "pg_prepared_xacts",
        ("prepared_transactions", "count(*)", "Transactions prepared for two-phase commit."),
        ("oldest_prepared_transaction_seconds", _age("min(prepared)"), "The age of the oldest of them."),
    ),
    _view(
        "pg_stat_database WHERE datname NOT IN ('template0', 'template1')",
        ("database_connections", "numbackends", "Connections to the database."),
        ("database_commits_total", "xact_commit", "Transactions committed."),
        ("database_rollbacks_total", "xact_rollback", "Transactions rolled back."),
        ("database_blocks_read_total", "blks_read", "Blocks read from the operating system."),
        ("database_blocks_hit_total", "blks_hit", "Blocks found in shared buffers."),
        ("database_rows_returned_total", "tup_returned", "Rows and index entries that scans went over."),
        ("database_rows_fetched_total", "tup_fetched", "Rows fetched through an index."),
        ("database_rows_inserted_total", "tup_inserted", "Rows inserted."),
        ("database_rows_updated_total", "tup_updated", "Rows updated."),
        ("database_rows_deleted_total", "tup_deleted", "Rows deleted."),
        ("database_recovery_conflicts_total", "conflicts", "Queries on a replica cancelled by replay."),
        ("database_deadlocks_total", "deadlocks", "Deadlocks found."),
        ("database_temp_files_total", "temp_files", "Temporary files made by queries."),
        ("database_temp_bytes_total", "temp_bytes", "Bytes written to them."),
        ("database_checksum_failures_total", "checksum_failures", "Pages read with a wrong checksum."),
        ("database_read_seconds_total", "blk_read_time / 1000", "Time spent reading, with track_io_timing."),
        ("database_write_seconds_total", "blk_write_time / 1000", "Time spent writing, with track_io_timing."),
        database="datname",
    ),
    _view(
        "pg_database",
        ("database_xid_age", "age(datfrozenxid)", "Age of the oldest unfrozen transaction ID; writes stop near 2^31."),
        ("database_multixact_age", "mxid_age(datminmxid)", "The same for multixact IDs."),
        database="datname",
    ),
    _checkpoints(
        "pg_stat_bgwriter", "checkpoints_timed", "checkpoints_req", "checkpoint_", "buffers_checkpoint", before=17
    ),
    _checkpoints("pg_stat_checkpointer", "num_timed", "num_requested", "", "buffers_written", since=17),
    _view(
        "pg_stat_bgwriter",
        ("bgwriter_buffers_written_total", "buffers_clean", "Buffers written by the background writer."),
        ("buffers_allocated_total", "buffers_alloc", "Shared buffers allocated."),
    ),
    _view(
        "pg_stat_wal",
        ("wal_records_total", "wal_records", "WAL records written."),
        ("wal_full_page_images_total", "wal_fpi", "Full page images among them."),
        ("wal_written_bytes_total", "wal_bytes", "WAL written."),
        ("wal_buffers_full_total", "wal_buffers_full", "Writes forced by full WAL buffers."),
    ),
    _view(
        "pg_stat_replication WHERE state NOT IN ('backup', 'startup') GROUP BY application_name",
        ("replica_streaming", "bool_or(state = 'streaming')", "1 if that replica has caught up and streams."),
        ("replica_synchronous", "bool_or(sync_state IN ('sync', 'quorum'))", "1 if it counts towards the quorum."),
        ("replica_flush_lag_bytes", f"greatest({_OWN_POSITION}, max(flush_lsn)) - min(flush_lsn)", "WAL it lacks."),
        (
            "replica_replay_lag_bytes",
            f"greatest({_OWN_POSITION}, max(replay_lsn)) - min(replay_lsn)",
            "WAL it has not replayed.",
        ),
        (
            "replica_replay_lag_seconds",
            f"""coalesce(extract(epoch FROM max(replay_lag)),
            CASE WHEN min(replay_lsn) >= {_OWN_POSITION} THEN 0 END)""",
            "How long a commit takes to show there.",
        ),
        replica="application_name",
    ),
    _view(
        "pg_replication_slots WHERE NOT temporary",
        ("slot_active", "active", "1 if the replication slot is in use."),
        ("slot_lost", "wal_status IS NOT DISTINCT FROM 'lost'", "1 if WAL that it needs is gone."),
        ("slot_retained_bytes", f"greatest({_OWN_POSITION}, restart_lsn) - restart_lsn", "WAL that it keeps."),
        ("slot_safe_bytes", "safe_wal_size", "WAL that can be written before it is lost."),
        slot="slot_name",
    ),
)

# These walk directories, so they run as a separate statement. On a slow disk the other statistics still arrive.
SIZE_VIEWS = (
    _view(
        "pg_database WHERE datallowconn AND NOT datistemplate",
        ("database_size_bytes", "pg_database_size(oid)", "The database's size on disk."),
        database="datname",
    ),
    _view("pg_ls_waldir()", ("wal_size_bytes", "sum(size)", "The size of pg_wal.")),
)


class Statement:
    """One SQL statement that reads several views in a single round trip."""

    def __init__(self, views: Sequence[View], major: int) -> None:
        self._major = major
        self._views = [view for view in views if major in view.majors]
        self.sql = "SELECT " + ", ".join(f"({view.sql}) AS {PREFIX}{at}" for at, view in enumerate(self._views))

    @cached_property
    def parts(self) -> list["Statement"]:
        """A statement for each view."""
        return [Statement([view], self._major) for view in self._views]

    def read(self, reply: Mapping[str, Any], page: Page) -> None:
        for view, rows in zip(self._views, reply.values(), strict=True):
            count = len(view.labels)
            for row in rows or ():
                for (_, column), value in zip(view.columns, row[count:], strict=True):
                    page.add(column, value, row[:count])
