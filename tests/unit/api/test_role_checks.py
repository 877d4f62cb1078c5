"""Which members pass each of Patroni's checks."""

from dataclasses import replace
from urllib.parse import parse_qsl

import pytest

from agent.api.role_checks import why_check_fails
from agent.api.routes import ROUTES
from agent.wire.errors import Refusal
from probes.kubelet import Serving

REPLICA = Serving(None, has_caught_up=True, lag_bytes=0, is_streaming=True)
MEMBERS = {
    "primary": Serving(None, is_primary=True),
    "sync": replace(REPLICA, is_synchronous=True),
    "lagging": replace(REPLICA, lag_bytes=2 << 20),
    "orphan": replace(REPLICA, lag_bytes=None, is_streaming=False),
    "new": replace(REPLICA, has_caught_up=False),
    "down": Serving("fenced"),
}
CHECKS = {route.path: route for route in ROUTES if route.is_role_check}


def passing(target):
    path, _, query = target.partition("?")
    filters = parse_qsl(query, keep_blank_values=True)
    return " ".join(name for name, one in MEMBERS.items() if not why_check_fails(CHECKS[path], filters, one, None))


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("/ /primary /master /leader /read-write /primary?tag_zone=a", "primary"),
        ("/replica", "sync lagging orphan"),
        ("/replica?lag=1MB /replica?lag=1GB&lag=1048576", "sync"),
        ("/replica?replication_state=streaming", "sync lagging"),
        ("/read-only /readiness", "primary sync lagging orphan"),
        ("/read-only?lag=1MB /readiness?lag=1MB&mode=write /read-only-sync /read-only-quorum", "primary sync"),
        ("/sync /synchronous /quorum", "sync"),
        ("/async /asynchronous", "lagging orphan"),
        ("/async?lag=3MB", "lagging"),
        ("/health", "primary sync lagging orphan new"),
        ("/standby-leader /standby_leader /replica?tag_zone=a /read-only?tag_zone=a /async?lag=0", ""),
    ],
)
def test_who_passes(targets, expected):
    assert {target: passing(target) for target in targets.split()} == dict.fromkeys(targets.split(), expected)


@pytest.mark.parametrize("query", ["max_lag=1MB", "lag=soon", "lag=", "replication_state=idle", "member=a"])
def test_a_filter_that_is_not_understood_is_refused_by_every_check(query):
    for path in CHECKS:
        with pytest.raises(Refusal, match=query.partition("=")[0]):
            passing(f"{path}?{query}")
