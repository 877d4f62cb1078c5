"""What is rendered from a person's own files: owned parameters, includes, and access that never widens."""

import os
import subprocess
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.postgres import access
from agent.postgres.conf_files import read_settings
from agent.postgres.conf_text import assignments, read_assignments, read_number
from agent.postgres.config import Configuration, UserConfig
from agent.postgres.layout import Layout
from agent.settings.model import Settings
from agent.settings.parameters import OWNED_PARAMETERS
from agent.system.account import Account
from tests.harness.seeded import seeded
from tests.harness.tools import postgres_bindir

CLOSING = "host all all all scram-sha-256"
ONE_ROLE = "host shop app all scram-sha-256"


class Data:
    def __init__(self, root):
        self.root = root
        self.layout = Layout(root / "data", root / "state", root / "run", Account(os.geteuid(), os.getegid()))
        for directory in (self.layout.state, self.layout.run):
            directory.mkdir()
        self.write(**{"PG_VERSION": "15\n", "postgresql.conf": "", "pg_hba.conf": access.NEW_HBA})
        self.configuration = Configuration(Settings(), self.layout)

    def write(self, **files):
        for name, text in files.items():
            (self.layout.pgdata / name).parent.mkdir(parents=True, exist_ok=True)
            (self.layout.pgdata / name).write_text(text, errors="surrogateescape")

    def render(self, **for_role):
        self.configuration.render(UserConfig(), for_role, None)
        files = read_settings(self.configuration.file) | read_settings(self.layout.pgdata / "postgresql.auto.conf")
        return {name: setting.value for name, setting in files.items()}

    def rules(self):
        """Those after the agent's own four."""
        self.render()
        return self.configuration.hba_file.read_text(errors="surrogateescape").split("\n")[4:-1]

    @property
    def warnings(self):
        return [warning.code for warning in self.configuration.warnings]


@pytest.fixture
def data(tmp_path):
    return Data(tmp_path)


@pytest.mark.parametrize(
    ("size", "slots_keep", "always_kept"),
    [(1 << 20, 32, 0), (10 << 30, 2560, 512), (1 << 63, (1 << 29) - 1, 512), (0, (1 << 29) - 1, 512)],
)
def test_postgres_accepts_what_is_derived_from_a_volume_of_any_size(data, monkeypatch, size, slots_keep, always_kept):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_blocks=size // 4096, f_frsize=4096))
    data.configuration = Configuration(Settings(replication_password="any"), data.layout)
    data.write(PG_VERSION="14\n")
    data.render()

    def as_read(name):
        argv = [postgres_bindir() / "postgres", "-C", name, f"--config-file={data.configuration.file}"]
        return int(subprocess.check_output([*argv, "-D", data.layout.pgdata], timeout=30))

    assert (as_read("max_slot_wal_keep_size"), as_read("wal_keep_size")) == (slots_keep, always_kept)


@pytest.mark.parametrize("file", ["postgresql.conf", "conf.d/1.conf", "postgresql.auto.conf"])
def test_every_parameter_that_the_manual_calls_overridden_is(data, file):
    data.write(**{"postgresql.conf": "include_dir 'conf.d'\n"})
    data.write(**{file: assignments(dict.fromkeys(OWNED_PARAMETERS, "theirs"))})
    kept = {name for name, value in data.render().items() if value == "theirs"}
    assert kept == {name for name, owned in OWNED_PARAMETERS.items() if owned.only_with_archive}
    assert "parameter_overridden" in data.warnings


def test_with_an_archive_nothing_owned_is_left_to_the_files(data):
    data.write(**{"postgresql.conf": assignments(dict.fromkeys(OWNED_PARAMETERS, "theirs"))})
    assert "theirs" not in data.render(archive_mode="on", archive_command="a", restore_command="r").values()


def test_what_a_failover_sets_for_a_moment_does_not_cost_a_person_their_value(data):
    written = "recovery_min_apply_delay = '1h'\nmax_standby_streaming_delay = '-1'\n"
    data.write(**{"postgresql.auto.conf": written})
    assert data.render(recovery_min_apply_delay="0", max_standby_streaming_delay="0")["recovery_min_apply_delay"] == "0"
    reloaded = threading.Event()
    data.configuration.render(UserConfig(), {}, None, reloaded.set)
    assert reloaded.wait(60)
    assert (data.layout.pgdata / "postgresql.auto.conf").read_text() == written


def test_limits_are_read_through_includes_in_postgresql_s_order(data):
    data.write(
        **{
            "postgresql.conf": "max_wal_senders = 1\ninclude_dir 'conf.d'\ninclude_if_exists gone\ninclude 'loop.conf'",
            "conf.d/1.conf": "max_connections = 200\ninclude '../more/x.conf'",
            "conf.d/2.conf": "MAX_CONNECTIONS '250' # a comment",
            "conf.d/3.conf.old": "max_connections = 1",
            "more/x.conf": "max_wal_senders = 0x10",
            "loop.conf": "include 'loop.conf'\n" * 50,
        }
    )
    limits = data.configuration.configured_limits(UserConfig())
    assert (limits["max_connections"], limits["max_wal_senders"]) == (250, 16)


@seeded
@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_a_value_is_read_back_as_it_was_written(value):
    assert list(read_assignments(assignments({"name": value}))) == [("name", value)]
    read_number(value)


def test_only_data_that_asks_for_it_gets_the_closing_rule(data):
    assert data.rules() == ["local all all trust", CLOSING]
    data.write(**{"pg_hba.conf": f"{ONE_ROLE} # the application\r\n"})
    assert (data.rules(), data.warnings) == ([ONE_ROLE], [])


def test_trusted_loopback_needs_a_password_and_yields_to_every_other_rule(data):
    data.write(**{"pg_hba.conf": "host all all 127.0.0.1/32 \\\n trust\nhost all intern all reject\n"})
    assert data.rules() == ["host all intern all reject", "host all all 127.0.0.1/32 scram-sha-256"]


def test_the_rules_come_from_hba_file_and_what_it_includes(data):
    etc = data.root / "etc"
    data.write(
        **{
            "postgresql.conf": f"hba_file = '{etc}/hba.conf'",
            "../etc/hba.conf": 'include_dir "rules.d"\ninclude_if_exists gone\nhost "@db#" @admins,x all md5\n',
            "../etc/rules.d/1.conf": "host all @../banned all reject",
        }
    )
    assert data.rules() == [f'host all @"{etc}/rules.d/../banned" all reject', f'host "@db#" @"{etc}/admins",x all md5']


@pytest.mark.parametrize("missing", ["pg_hba.conf", "included"])
def test_access_ends_where_a_file_is_missing(data, missing):
    data.write(**{"pg_hba.conf": f"{access.NEW_HBA}include included\nhost all all all md5\n", "included": ""})
    (data.layout.pgdata / missing).unlink()
    assert not [rule for rule in data.rules() if rule.startswith("host")]
    assert data.warnings == ["configuration_missing"]


@pytest.mark.parametrize("was_run_by_the_first_release", [True, False])
def test_data_that_the_first_release_ran_keeps_its_rule_until_a_person_drops_it(data, was_run_by_the_first_release):
    data.write(**{"pg_hba.conf": ONE_ROLE})
    access.migrate_closing_rule(data.layout, has_run_this_data=was_run_by_the_first_release)
    if was_run_by_the_first_release:
        assert (data.rules(), data.warnings) == ([ONE_ROLE, CLOSING], ["access_widened"])
        (data.layout.pgdata / access.INHERITED_RULE).unlink()
    access.migrate_closing_rule(data.layout, has_run_this_data=True)
    assert (data.rules(), data.warnings) == ([ONE_ROLE], [])


@seeded
@given(st.lists(st.sampled_from(["host", " ", "all", "@", '"', "#", "\\", "\n", "include", "trust", ",", "\0", "/"])))
def test_no_text_in_pg_hba_is_an_error_or_brings_the_closing_rule(tmp_path_factory, words):
    file = tmp_path_factory.getbasetemp() / "pg_hba.conf"
    file.write_text("".join(words))
    rules = access.read_own_rules(file)
    assert not rules.asks_for_closing_rule and not any("\n" in line for line in rules.lines)
