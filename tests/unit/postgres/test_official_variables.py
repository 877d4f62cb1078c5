"""No variable of the official image is passed over in silence."""

import os

import pytest

from agent.host.init_scripts import list_scripts
from agent.postgres import script_links
from agent.postgres.access import NEW_HBA
from agent.postgres.layout import Layout
from agent.postgres.preflight import settings_without_effect
from agent.settings.load import SettingsSource
from agent.system.account import Account
from agent.wire.errors import OperationalError

VALUES = {
    "POSTGRES_USER": "shop",
    "POSTGRES_DB": "orders",
    "POSTGRES_INITDB_ARGS": "--locale=C",
    "POSTGRES_INITDB_WALDIR": "/wal",
    "POSTGRES_HOST_AUTH_METHOD": "reject",
}


@pytest.mark.parametrize(("name", "value"), VALUES.items())
def test_each_is_read_from_itself_or_its_file(tmp_path, name, value):
    (tmp_path / "value").write_text(f"{value}\n")
    for source in (SettingsSource({name: value}), SettingsSource({f"{name}_FILE": str(tmp_path / "value")})):
        assert str(getattr(source.load_each(), name.lower())) == value
        assert source.unused_variables() == []


def test_an_unknown_one_is_named_without_its_value_and_a_service_link_is_not():
    links = {"POSTGRES_PORT": "tcp://10.0.0.1:5432", "POSTGRES_SERVICE_HOST": "10.0.0.1"}
    source = SettingsSource({"POSTGRES_PASWORD": "a-secret", "POSTGRES_PASSWORD_FILE": "/file"} | links)

    assert source.unused_variables() == [
        "POSTGRES_PASWORD is not a setting, and only init scripts see it; did you mean POSTGRES_PASSWORD?"
    ]


@pytest.fixture
def layout(tmp_path):
    for name in ("data", "state"):
        (tmp_path / name).mkdir()
    return Layout(tmp_path / "data", tmp_path / "state", tmp_path / "run", Account(os.geteuid(), os.getegid()))


def test_those_that_do_not_apply_to_existing_data_are_named(layout):
    def named():
        return [sentence.split()[0] for sentence in settings_without_effect(SettingsSource(VALUES).load_each(), layout)]

    assert named() == []
    (layout.pgdata / "PG_VERSION").write_text("17\n")
    (layout.pgdata / "pg_hba.conf").write_text(NEW_HBA)
    assert named() == ["POSTGRES_DB", "POSTGRES_INITDB_ARGS"]
    (layout.pgdata / "pg_hba.conf").write_text("local all all trust\n")
    assert named()[2:] == ["POSTGRES_HOST_AUTH_METHOD"]


def test_data_that_was_put_in_place_after_a_kill_during_the_scripts_is_left_alone(layout):
    script_links.make_links(layout)
    for link in layout.pgdata.iterdir():
        link.unlink()
    for name in ("PG_VERSION", "postgresql.conf"):
        (layout.pgdata / name).write_text("theirs")

    script_links.remove_links(layout)

    assert sorted(os.listdir(layout.pgdata)) == ["PG_VERSION", "postgresql.conf"]
    assert os.listdir(layout.state) == []


def test_an_init_directory_may_be_missing_but_not_unreadable(tmp_path):
    assert list_scripts(tmp_path / "init") == []
    (tmp_path / "init").write_text("a file that was mounted in its place")
    with pytest.raises(OperationalError, match="cannot be listed"):
        list_scripts(tmp_path / "init")
