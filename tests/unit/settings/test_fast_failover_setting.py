import pytest
from pydantic import ValidationError

from agent.settings.model import Settings
from agent.settings.rules import check_together
from agent.wire.errors import ConfigError


def checked(**given):
    base = {"pgdata": "/data", "control_plane": "kubernetes", "cluster": "c", "token": "t", "replication_password": "p"}
    check_together(settings := Settings(**base | given))
    return settings.fast_failover


def test_it_is_off_unless_given_a_duration():
    assert [checked(), checked(fast_failover="OFF"), checked(fast_failover="750ms")] == [None, None, 0.75]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"fast_failover": "on"}, "expected off, or a positive duration"),
        ({"fast_failover": "0"}, "expected off, or a positive duration"),
        ({"fast_failover": "100ms"}, "at least 250ms"),
        ({"fast_failover": "6s"}, "at most half of PGPOD_LEASE_DURATION"),
        ({"fast_failover": "1s", "control_plane": "none"}, "needs the Lease"),
    ],
)
def test_a_value_that_cannot_work_is_refused(given, words):
    with pytest.raises((ConfigError, ValidationError), match=words):
        checked(**given)
