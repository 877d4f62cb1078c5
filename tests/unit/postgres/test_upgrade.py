import pytest

from agent.postgres.control_file import ClusterState, ControlFile
from agent.postgres.upgrade import upgrade_between
from agent.wire.errors import ConfigError
from agent.wire.peer import Upgrade


def control(system_id, segment, state=ClusterState.SHUT_DOWN):
    return ControlFile(system_id, state, segment * 1000 + 40, 0, 1, 0, 0, {}, 1000)


def test_the_record_names_the_old_data_and_its_end():
    found = upgrade_between(control("7", 5), 15, control("8", 6), 18)
    assert found == Upgrade(system_id="7", timeline=1, position=5041, major=18)


@pytest.mark.parametrize(
    ("old", "new", "new_major", "words"),
    [
        (control("7", 5), control("8", 6), 15, "put the upgraded data at PGDATA"),
        (control("7", 5, ClusterState.SHUT_DOWN_IN_RECOVERY), control("8", 6), 18, "primary"),
        (control("7", 5), control("8", 6, ClusterState.IN_PRODUCTION), 18, "not shut down"),
        (control("7", 5), control("8", 1), 18, "pg_upgrade has not run"),
    ],
)
def test_data_that_cannot_be_an_upgrade_is_refused(old, new, new_major, words):
    with pytest.raises(ConfigError, match=words):
        upgrade_between(old, 15, new, new_major)
