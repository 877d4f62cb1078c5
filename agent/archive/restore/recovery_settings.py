"""The parameters without which a backup cannot be recovered, or the recovered data cannot start.

The source's `parameters` lived in pgpod's settings, and are not in its backups. So they are derived from the data.
"""

import logging
import math
import os
from contextlib import suppress
from pathlib import Path

from agent.postgres.conf_text import assignments
from agent.postgres.control_file import ControlFile
from agent.postgres.layout import Layout
from agent.postgres.programs import Programs
from agent.settings.model import Settings
from agent.system.account import Account
from agent.system.children import Children
from agent.system.files import scratch_file, write_atomically, write_if_changed
from agent.system.waiting import finish_in_thread

log = logging.getLogger(__name__)

# WAL may add prepared transactions and replication origins to those in the backup. Room for them costs little.
_HEADROOM = 1000
_DEFAULT_CONNECTIONS = 100
_DEFAULT_LOCKS = 64
_USUAL_SLOTS = 32
_BYTES_PER_ORIGIN = 16


class DataSettings:
    """Derives settings from a data directory whose server is down."""

    def __init__(self, data: Path, programs: Programs, children: Children) -> None:
        self._data = data
        self._programs = programs
        self._children = children
        self._origins_limit = "max_active_replication_origins" if programs.major >= 18 else "max_replication_slots"

    async def configured(self, name: str) -> str | None:
        """Returns the parameter's value in the data's own files; None if PostgreSQL cannot read them here."""
        argv: list[str | Path] = [self._programs / "postgres", "-D", self._data, "-C", name]
        # Standard output is kept apart from the log, which has a line for each file that `include_if_exists` skips.
        with scratch_file() as value:
            finished = await self._children.run(argv, timeout=30, stdout=value.fileno())
            value.seek(0)
            return None if finished.code else os.fsdecode(value.read()).strip()

    def _origins(self) -> int:
        with suppress(FileNotFoundError):
            return (self._data / "pg_logical/replorigin_checkpoint").stat().st_size // _BYTES_PER_ORIGIN
        return 0

    async def for_recovery(self, control: ControlFile) -> dict[str, str]:
        limits, megabytes = control.limits, control.segment_size >> 20
        prepared = limits["max_prepared_transactions"] + _HEADROOM
        # Prepared transactions take their locks again, in a table that must be as large as the source's.
        locks = limits["max_locks_per_transaction"] * (sum(limits.values()) - limits["max_locks_per_transaction"])
        parameters = {
            "min_wal_size": f"{max(80, 2 * megabytes)}MB",
            "max_wal_size": f"{max(1024, 4 * megabytes)}MB",
            "max_prepared_transactions": str(prepared),
            "max_locks_per_transaction": str(max(_DEFAULT_LOCKS, math.ceil(locks / (prepared + _DEFAULT_CONNECTIONS)))),
            "max_replication_slots": str(_HEADROOM),
            self._origins_limit: str(self._origins() + _HEADROOM),
            # PostgreSQL crashes with a bus error if the node has huge pages that the pod may not use.
            "huge_pages": "off",
        }
        if any(path.is_dir() and not path.is_symlink() for path in self._data.glob("pg_tblspc/*")):
            parameters["allow_in_place_tablespaces"] = "on"
        # An extension may write WAL records that only it can replay.
        if libraries := await self.configured("shared_preload_libraries"):
            parameters["shared_preload_libraries"] = libraries
            parameters["dynamic_library_path"] = await self.configured("dynamic_library_path") or "$libdir"
        return parameters

    async def keep_needed_limits(self, source: ControlFile, account: Account) -> None:
        """Adds to postgresql.conf the limits that the recovered data exceeds. `parameters` still override them."""
        needs: dict[str, tuple[int, int]] = {}
        if origins := self._origins():
            needs[self._origins_limit] = origins, origins + _USUAL_SLOTS
        if prepared := len(os.listdir(self._data / "pg_twophase")):
            needs["max_prepared_transactions"] = prepared, max(prepared, source.limits["max_prepared_transactions"])
            needs["max_locks_per_transaction"] = (source.limits["max_locks_per_transaction"],) * 2
        if (megabytes := source.segment_size >> 20) > 32:
            needs |= {"min_wal_size": (2 * megabytes, 2 * megabytes), "max_wal_size": (2 * megabytes, 16 * megabytes)}
        raised = {}
        for name, (least, chosen) in needs.items():
            configured = await self.configured(name) or ""
            if not configured.isdigit() or int(configured) < least:
                raised[name] = str(chosen)
        if raised:
            log.warning("the restored data needs %s; added to postgresql.conf", " ".join(assignments(raised).split()))
            path = self._data / "postgresql.conf"
            added = f"\n# Added by pgpod's restore, since the data needs it.\n{assignments(raised)}".encode()
            content = (path.read_bytes() if path.exists() else b"") + added
            await finish_in_thread(lambda: write_atomically(path, content, account))


def private_parameters(layout: Layout, settings: Settings) -> dict[str, str]:
    """Returns the parameters for a server that only replays WAL.

    It takes and makes no connections, and logs in a fixed format.
    """
    closed, empty = layout.run / "restore-hba.conf", layout.run / "restore-ident.conf"
    write_if_changed(closed, b"local all all reject\n", layout.account)
    write_if_changed(empty, b"", layout.account)
    return {
        "hba_file": str(closed),
        "ident_file": str(empty),
        "listen_addresses": "",
        "port": str(settings.pgport % 65535 + 1),
        "unix_socket_directories": f'"{layout.run}"',
        "ssl": "off",
        "hot_standby": "off",
        "archive_mode": "off",
        "autovacuum": "off",
        # A subscription would otherwise take changes from its publisher, and an extension would run its jobs.
        "max_worker_processes": "0",
        "max_logical_replication_workers": "0",
        "recovery_min_apply_delay": "0",
        "restart_after_crash": "off",
        "wal_log_hints": "on",
        # If this were off, the end of recovery would delete the source's commit timestamps.
        "track_commit_timestamp": "on",
        "lc_messages": "C",
        "log_destination": "stderr",
        "logging_collector": "off",
        "log_line_prefix": "",
        "log_min_messages": "warning",
        "log_error_verbosity": "default",
    }
