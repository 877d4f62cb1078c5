"""Checks PGDATA, the state directory and the WAL directory before anything on disk is changed."""

import os
import re
from pathlib import Path

from agent.postgres.access import INHERITED_RULE, read_own_rules
from agent.postgres.control_file import read_control_file
from agent.postgres.data_directory import entries, is_half_moved, major_version
from agent.postgres.layout import Layout, mount_point_of
from agent.postgres.script_links import has_links
from agent.settings.model import Settings, variable_name
from agent.settings.wal_dir import named_wal_dirs
from agent.wire.errors import ConfigError

# CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID and SETUID.
_CAPABILITIES_TO_SWITCH_USER = 0b11101011


def check_directories(settings: Settings, layout: Layout, *, is_being_rewound: bool) -> None:
    pgdata = layout.pgdata
    where = f"PGDATA is {str(settings.pgdata)!r}"
    _check_capabilities(layout)
    _check_access(where, pgdata, layout)
    _check_access(f"PGPOD_STATE_DIR is {str(layout.state)!r}", layout.state, layout)
    for name, wal_dir in named_wal_dirs(settings).items():
        _check_access(f"{name} is {str(wal_dir)!r}", wal_dir, layout)
    if mount_point_of(layout.state) != mount_point_of(pgdata):
        raise ConfigError(
            f"PGPOD_STATE_DIR is {str(layout.state)!r}, on another volume than PGDATA; keep both on the data volume"
        )
    if layout.state_is_inside and (settings.may_have_peers or settings.has_source):
        raise ConfigError(
            f"{where}, the top of its volume, which leaves a member of a cluster no room for its state; stop "
            f"PostgreSQL, move any files there but lost+found into {pgdata}/pgdata, and set PGDATA to that"
        )
    if is_half_moved(layout) or is_being_rewound or has_links(layout):
        return
    if major_version(pgdata):
        if not read_control_file(pgdata):
            raise ConfigError(f"{where}, whose global/pg_control is missing or damaged; restore it from a backup")
    elif meant := _cluster_nearby(pgdata):
        raise ConfigError(
            f"{where}, which holds no cluster, while {meant} does; set PGDATA to that, or move it away to start afresh"
        )
    elif found := entries(pgdata):
        raise ConfigError(
            f"{where}, which holds {found[0]!r} and is no data directory; name an empty or a new directory"
        )
    elif unused := _unused_volume(pgdata):
        raise ConfigError(
            f"{where}, so the volume at {unused} would not hold the data; from PostgreSQL 18 on, mount it at "
            f"{unused.parent}"
        )


def directory_warnings(layout: Layout) -> list[str]:
    """Warns of a mounted volume that does not hold the data.

    The first release initialized such data without refusing.
    """
    if not (unused := _unused_volume(layout.pgdata)):
        return []
    return [
        f"the data in {layout.pgdata} is not on the volume at {unused}, and may be deleted with the container; "
        f"stop the container, copy {unused.parent} to a volume, and mount that there"
    ]


def settings_without_effect(settings: Settings, layout: Layout) -> list[str]:
    """A sentence for each variable of the official image that is set, and does not apply to this data."""
    has_data, given = bool(major_version(layout.pgdata)), settings.model_fields_set
    if not has_data and not settings.restore_from:
        return []
    why = "PGDATA already holds data" if has_data else "the data is restored"
    sentences = [
        f"{variable_name(key)} makes nothing, since {why}"
        for key in ("postgres_db", "postgres_initdb_args")
        if key in given
    ]
    if has_data and "postgres_host_auth_method" in given and not (layout.pgdata / INHERITED_RULE).exists():
        rules = read_own_rules(layout.pgdata / "pg_hba.conf")
        if not rules.asks_for_closing_rule:
            sentences.append("POSTGRES_HOST_AUTH_METHOD adds no rule to data that pgpod did not make; use pg_hba")
    return sentences


def _unused_volume(pgdata: Path) -> Path | None:
    """From 18 the official image keeps its data in `<major>/docker`, and no longer in `data` beside that."""
    major = pgdata.parent.name
    if pgdata.name != "docker" or not major.isdecimal() or int(major) < 18:
        return None
    former = Path(os.path.realpath(pgdata.parent.parent), "data")
    return former if mount_point_of(former) == former else None


def _check_capabilities(layout: Layout) -> None:
    held = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    if layout.account.is_other_user and held and ~int(held[1], 16) & _CAPABILITIES_TO_SWITCH_USER:
        raise ConfigError(
            "pgpod runs as root without the capabilities to run PostgreSQL as another user; "
            f"run it as user {layout.account.uid}, which needs none (--user, or runAsUser)"
        )


def _check_access(where: str, path: Path, layout: Layout) -> None:
    if closed := layout.account.first_inaccessible_directory(path):
        raise ConfigError(f"{where}, and PostgreSQL's user may not enter {closed}; open it, or choose another place")
    existing = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not existing.is_dir():
        raise ConfigError(f"{where}, and {existing} is not a directory; choose another place")
    if os.statvfs(existing).f_flag & os.ST_RDONLY:
        raise ConfigError(f"{where}, and the volume under {existing} is read-only; mend it, or mount it for writing")
    if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        raise ConfigError(
            f"{where}, and user {os.geteuid()} may not write in {existing}; change its owner, or set fsGroup"
        )
    if existing == layout.pgdata and os.geteuid() not in (0, existing.stat().st_uid):
        raise ConfigError(
            f"{where}, which belongs to user {existing.stat().st_uid} while pgpod runs as {os.geteuid()}; "
            f"change its owner, run as that user, or use a new directory such as {existing}/pgdata"
        )


def _cluster_nearby(pgdata: Path) -> Path | None:
    """Finds a data directory in PGDATA's parent, in a child, or at another version's path in the official image."""
    places = [pgdata.parent, *(pgdata / name for name in entries(pgdata)), *pgdata.glob("*/docker")]
    if pgdata.name == "docker" and re.fullmatch(r"\d+", pgdata.parent.name):
        top = pgdata.parent.parent
        places += [top, top / "data", *top.glob("*/docker")]
    elif pgdata.name == "data":
        places += pgdata.parent.glob("*/docker")
    return next((place for place in places if major_version(place)), None)
