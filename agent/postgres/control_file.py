"""Reads `global/pg_control`, whose first fields lie at the same offsets from PostgreSQL 14 to 18.

Rejected: running pg_controldata. A switchover polls this file every few milliseconds.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

_LAYOUT = struct.Struct("=Q8xi12xQQI84xQI32x5i28xI")

# A standby refuses to replay WAL from a primary on which one of these is higher.
SHARED_LIMITS = (
    "max_connections",
    "max_worker_processes",
    "max_wal_senders",
    "max_prepared_transactions",
    "max_locks_per_transaction",
)


class ClusterState(IntEnum):
    STARTING_UP = 0
    SHUT_DOWN = 1
    SHUT_DOWN_IN_RECOVERY = 2
    SHUTTING_DOWN = 3
    IN_CRASH_RECOVERY = 4
    IN_ARCHIVE_RECOVERY = 5
    IN_PRODUCTION = 6


@dataclass(frozen=True)
class ControlFile:
    system_id: str
    state: ClusterState
    checkpoint: int
    """Where the latest checkpoint record starts."""
    redo: int
    checkpoint_timeline: int
    min_recovery_point: int
    min_recovery_timeline: int
    limits: dict[str, int]
    segment_size: int

    @property
    def timeline(self) -> int:
        return max(self.checkpoint_timeline, self.min_recovery_timeline)


def read_control_file(pgdata: Path, name: str = "pg_control") -> ControlFile | None:
    try:
        with open(pgdata / "global" / name, "rb", buffering=0) as file:
            fields = _LAYOUT.unpack(file.read(_LAYOUT.size))
        system_id, state, checkpoint, redo, timeline, recovery_point, recovery_timeline, *limits, size = fields
        if not system_id or size.bit_count() != 1:
            return None
        return ControlFile(
            str(system_id),
            ClusterState(state),
            checkpoint,
            redo,
            timeline,
            recovery_point,
            recovery_timeline,
            dict(zip(SHARED_LIMITS, limits, strict=True)),
            size,
        )
    except (OSError, struct.error, ValueError):
        return None
