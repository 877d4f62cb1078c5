"""Whom a member streams from, and the replication settings that follow from that."""

import hashlib
import re
from dataclasses import dataclass, field

SLOT_PREFIX = "pgpod_"


def slot_name(member_name: str) -> str:
    """Slots allow fewer letters than members do, so any name that loses something gets a hash as well."""
    plain = SLOT_PREFIX + re.sub(r"[^a-z0-9]", "_", member_name.lower())
    if re.fullmatch(r"[a-z0-9-]{1,57}", member_name):
        return plain
    return f"{plain[:54]}_{hashlib.sha256(member_name.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class WalSource:
    """A member that WAL or a copy of the data can be had from."""

    name: str
    address: str
    endpoints: tuple[str, ...]
    """Its PostgreSQL, in the order to try."""
    timeline: int
    session: str
    is_synchronous: bool
    lock_id: str | None = None
    """Only of a primary."""
    ips: tuple[str, ...] = field(default=(), compare=False)
    """Where the first endpoint's name led when this session of its agent answered. DNS may still say otherwise."""


@dataclass(frozen=True)
class ReplicationSettings:
    """The part of PostgreSQL's configuration that depends on the member's role."""

    synchronous_replicas: int = 0
    sync_standbys: tuple[str, ...] = ()
    """With that number, `synchronous_standby_names`."""
    endpoints: tuple[str, ...] = ()
    """Where to stream from, in the order to try. Empty for nowhere."""
    ips: tuple[str, ...] = ()
    application_name: str = ""
    slot: str = ""
    retries_quickly: bool = False
    """`wal_retrieve_retry_interval` is a tenth of a second instead of one."""
    ignores_archive: bool = False
    ignores_apply_delay: bool = False
