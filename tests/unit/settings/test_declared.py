"""`roles` and `databases` in the file: what is read, and how a mistake is worded."""

import pytest
import yaml
from click.testing import CliRunner

from agent.cli.run import check
from agent.settings.load import SettingsSource
from agent.wire.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def load(text, **environ):
        (tmp_path / "pgpod.yaml").write_text(text)
        return SettingsSource({"PGDATA": "/data/pg"} | environ, tmp_path / "pgpod.yaml").load()

    return load


def test_a_mapping_and_a_list_mean_the_same(load):
    mapping = load("roles: {a: {login: on, member_of: 'b, c'}, b: }\ndatabases: {d: {extensions: [citext]}}")
    listed = load("roles: [{name: a, login: yes, member_of: [b, c]}, b]\ndatabases: [{name: d, extensions: citext}]")
    assert (mapping.roles, mapping.databases) == (listed.roles, listed.databases)
    assert mapping.roles["a"].member_of == ("b", "c")
    assert mapping.roles["b"].login is mapping.roles["b"].member_of is None


def test_a_name_is_text_even_if_it_looks_like_a_setting_or_a_value(load):
    settings = load("roles: {primary: , 007: , no: , null: }\ndatabases: {archive: {owner: no}}")
    assert list(settings.roles) == ["primary", "007", "no", "null"]
    assert settings.databases["archive"].owner == "no"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("roles: a", "expected a mapping"),
        ("roles: {a: hunter2}", "roles.a in .* expected a mapping"),
        ("roles: {a: {password: hunter2}}", "roles.a in .*did you mean password_file"),
        ("roles: {a: {password:hunter2}}", "password_file"),
        ("roles: [{password: hunter2}]", "entry 1 has no name"),
        ("roles: [a, a]", "'a' is given twice"),
        ("roles: {a: {logn: true}}", "did you mean login"),
        ("roles: {a: {login: maybe}}", "roles.a.login in .*true or false"),
        ("roles: {a: {connection_limit: -2}}", "roles.a.connection_limit"),
        ("roles: {a: {valid_until: 2030-01-31}}", "with its offset"),
        ("roles: {pgpod_replication: {login: false}}", "'pgpod_replication'.*reserved"),
        ("roles: {pg_monitor: }", "'pg_monitor'.*reserved"),
        ("roles: {postgres: {login: false}}", "roles.postgres is the superuser"),
        ("roles: {a: {member_of: [pgpod_replication]}}", "roles.a.member_of.*reserved"),
        ("roles: {a: {member_of: [b]}, b: {member_of: [a]}}", "circle"),
        (f"roles: {{{'é' * 32}: }}", "1 to 63 bytes"),
        ("app_user: a\napp_password: secret\nroles: {a: {password_file: /p}}", "PGPOD_APP_PASSWORD"),
        ("app_user: a\ndatabases: {a: {owner: b}}", "databases.a.owner.*PGPOD_APP_USER"),
        ("databases: {postgres: {owner: a}}", "databases.postgres.owner"),
        ("databases: {template0: }", "databases.template0"),
        ("databases: {d: {owner: pgpod_monitor}}", "databases.d.owner.*reserved"),
        ("databases: {d: {extensions: {citext: 1}}}", "databases.d.extensions.*a list"),
    ],
)
def test_a_mistake_is_refused_by_name(load, text, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        load(text)
    assert "hunter2" not in str(refusal.value)


def test_check_prints_the_entries_and_reads_the_password_files(tmp_path):
    file, password = tmp_path / "pgpod.yaml", tmp_path / "password"
    declared = {
        "roles": {"a": {"login": True, "member_of": [], "password_file": str(password)}},
        "databases": {"d": {}},
    }
    file.write_text(yaml.safe_dump(declared))

    def run():
        return CliRunner().invoke(check, ["--config", str(file)], env={"PGDATA": str(tmp_path / "data")})

    assert "roles.a.password_file" in str(run().exception)
    password.write_text("hunter2\n")
    output = run().output
    assert yaml.safe_load(output).items() >= declared.items() and "hunter2" not in output
