"""Tells from two control files whether pg_upgrade can have made the one data directory from the other."""

from agent.postgres.control_file import ClusterState, ControlFile
from agent.wire.errors import ConfigError
from agent.wire.peer import Upgrade


def upgrade_between(old: ControlFile, old_major: int, new: ControlFile, new_major: int) -> Upgrade:
    """Raises `ConfigError` unless the new data can have been made from the old."""
    if new_major <= old_major:
        raise ConfigError(
            f"PGDATA holds PostgreSQL {new_major} data, and the old directory {old_major}; "
            "put the upgraded data at PGDATA, and name the directory that it was made from"
        )
    if old.state is not ClusterState.SHUT_DOWN:
        raise ConfigError("the old data is not that of a primary that was stopped cleanly; upgrade the primary's")
    if new.state is not ClusterState.SHUT_DOWN:
        raise ConfigError("the data in PGDATA was not shut down cleanly; stop its server, or run pg_upgrade again")
    # pg_upgrade begins the new WAL in the segment after the old one's last.
    if new.checkpoint // new.segment_size <= old.checkpoint // old.segment_size:
        raise ConfigError(
            "the WAL in PGDATA does not continue the old data's, so pg_upgrade has not run on it, or the old data has "
            "taken writes since; run pg_upgrade"
        )
    return Upgrade(system_id=old.system_id, timeline=old.timeline, position=old.checkpoint + 1, major=new_major)
