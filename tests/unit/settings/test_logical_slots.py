import pytest

from agent.settings.load import SettingsSource
from agent.settings.logical_slots import check_logical_slot_version, logical_slot_parameters
from agent.wire.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "pgpod.yaml").write_text(text)
        return SettingsSource({"PGDATA": "/data/pg"}, tmp_path / "pgpod.yaml").load()

    return load


def test_off_sets_nothing_and_suits_every_version(load):
    settings = load("logical_slots: off\nparameters: {wal_level: replica, synchronized_standby_slots: x}")
    assert logical_slot_parameters(settings) == {}
    check_logical_slot_version(settings, 14)


def test_failover_needs_postgresql_17(load):
    settings = load("logical_slots: failover\nparameters: {wal_level: LOGICAL, hot_standby_feedback: true}")
    check_logical_slot_version(settings, 17)
    with pytest.raises(ConfigError, match="needs PostgreSQL 17 or later, and this is 16"):
        check_logical_slot_version(settings, 16)


@pytest.mark.parametrize(
    "line",
    ["wal_level: replica", "hot_standby_feedback: off", "sync_replication_slots: 0", "synchronized_standby_slots: x"],
)
def test_a_parameter_that_contradicts_it_is_refused(load, line):
    with pytest.raises(ConfigError, match=f"{line.partition(':')[0]} is .* PGPOD_LOGICAL_SLOTS=failover sets it"):
        load(f"logical_slots: failover\nparameters: {{{line}}}")


def test_a_member_that_is_no_candidate_chooses_whether_it_copies(load):
    settings = load("logical_slots: failover\ncandidate: false\nparameters: {hot_standby_feedback: off}")
    assert set(logical_slot_parameters(settings)) == {"wal_level", "synchronized_standby_slots"}
