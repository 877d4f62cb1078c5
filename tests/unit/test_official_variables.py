"""No variable of the official image is passed over in silence."""

import pytest

from agent.member.init_scripts import list_scripts
from agent.settings.load import Source
from agent.wire.errors import Trouble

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
    for source in (Source({name: value}), Source({f"{name}_FILE": str(tmp_path / "value")})):
        assert str(getattr(source.load_each(), name.lower())) == value
        assert source.unused_variables() == []


def test_an_unknown_one_is_named_without_its_value_and_a_service_link_is_not():
    links = {"POSTGRES_PORT": "tcp://10.0.0.1:5432", "POSTGRES_SERVICE_HOST": "10.0.0.1"}
    source = Source({"POSTGRES_PASWORD": "a-secret", "POSTGRES_PASSWORD_FILE": "/file"} | links)

    assert source.unused_variables() == [
        "POSTGRES_PASWORD is not a setting, and only init scripts see it; did you mean POSTGRES_PASSWORD?"
    ]


def test_an_init_directory_may_be_missing_but_not_unreadable(tmp_path):
    assert list_scripts(tmp_path / "init") == []
    (tmp_path / "init").write_text("a file that was mounted in its place")
    with pytest.raises(Trouble, match="cannot be listed"):
        list_scripts(tmp_path / "init")
