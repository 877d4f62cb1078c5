"""The settings that decide what a failover can lose, and so should be equal on every candidate."""

from agent.settings.model import Settings
from agent.settings.values import format_size


def safety_settings(settings: Settings) -> dict[str, str]:
    found = {"PGPOD_SYNCHRONOUS_REPLICAS": str(settings.synchronous_replicas)}
    found["PGPOD_SYNCHRONOUS_MODE"] = settings.synchronous_mode
    if settings.uses_lease:
        found["PGPOD_FAILOVER"] = settings.failover
        found["PGPOD_FAILOVER_MAX_LAG"] = format_size(settings.failover_max_lag)
        found["PGPOD_LEASE_DURATION"] = f"{settings.lease_duration:g}s"
    if settings.fast_failover:
        found["PGPOD_FAST_FAILOVER"] = f"{settings.fast_failover:g}s"
    return found
