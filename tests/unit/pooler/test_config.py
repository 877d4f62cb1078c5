import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.pooler.config import INI_FILE, Configuration, load_settings
from agent.pooler.reloading import LiveConfiguration
from agent.settings.load import SettingsSource
from agent.settings.pgbouncer import check_pgbouncer
from agent.wire.errors import ConfigError
from tests.harness.manual import DOCS
from tests.harness.seeded import seeded

BASE = {"PGPOD_PEERS": "db", "PGPOD_POOLER_PASSWORD": "a-secret", "PGPOD_NAME": "pooler"}


def ini_lines(own, version=(1, 18, 0)):
    files = Configuration("", 5432, own, "secret", None, None).files(Path("/run"), version, "console", ("db", 5432))
    return files[INI_FILE].decode().split("\n")


@pytest.mark.parametrize(
    ("variables", "pgbouncer", "words"),
    [
        ({"PGPOD_PEERS": ""}, {}, "PGPOD_PEERS is not set"),
        ({"PGPOD_POOLER_PASSWORD": ""}, {}, "PGPOD_POOLER_PASSWORD is not set"),
        ({"PGPOD_POOLER_PASSWORD_FILE": "/nowhere"}, {}, "keep one"),
        ({"PGPOD_POOLER_PASSWORD": "md5" + "a" * 32}, {}, "looks like a hash"),
        ({"PGPOD_TLS_CERT": "/cert"}, {}, "set both"),
        ({"PGPOD_TLS_CA": __file__}, {}, "PGPOD_TLS_CA cannot be used"),
        ({"PGPORT": "8000"}, {}, "use one port"),
        ({}, {"Listen_Port": "1"}, "set PGPORT"),
        ({}, {"server_login_retry": "15"}, "refused for that long"),
        ({}, {"disable_pqexec": "1"}, "simple queries"),
        ({}, {"client_tls_sslmode": "require"}, "set PGPOD_TLS_CERT"),
        ({}, {"auth_type": "trust"}, "scram-sha-256 or md5"),
        ({}, {"server_check_query": "select 1\nauth_type = any"}, "line break"),
        ({}, {"%include /etc/passwd": "1"}, "not a name"),
        ({}, {"pool_mode": "session", "POOL_MODE": "session"}, "twice"),
        ({}, {"databases": {"shop": "host=x"}}, "single value"),
    ],
)
def test_a_bad_setting_is_refused_with_its_fix(tmp_path, variables, pgbouncer, words):
    (tmp_path / "pgpod.yaml").write_text(json.dumps({"pgbouncer": pgbouncer}))
    with pytest.raises(ConfigError, match=words):
        LiveConfiguration(SettingsSource(BASE | variables, tmp_path / "pgpod.yaml"))


def test_it_shares_a_file_with_the_members_without_having_their_secrets(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (DOCS / "pooler.md").read_text(), re.DOTALL)[1]
    (tmp_path / "pgpod.yaml").write_text(f"{example}token_file: /nowhere\nparameters: {{work_mem: 8MB}}\n")
    live = LiveConfiguration(SettingsSource(BASE, tmp_path / "pgpod.yaml"))
    assert live.current.own["default_pool_size"] == "40" and live.secrets.read("token") is None


def test_transaction_pooling_is_the_default_and_a_setting_replaces_its_default():
    assert "pool_mode = transaction" in ini_lines(load_settings(SettingsSource(BASE)).pgbouncer)
    assert [line for line in ini_lines({"pool_mode": "session"}) if "pool_mode" in line] == ["pool_mode = session"]


def test_only_a_pgbouncer_that_knows_prepared_statements_is_told_of_them():
    assert not any("prepared" in line for line in ini_lines({}))
    assert "max_prepared_statements = 200" in ini_lines({}, (1, 24, 1))


@seeded
@given(st.text(max_size=8) | st.just("server_check_query"), st.text())
def test_no_setting_adds_more_than_its_own_line(name, value):
    try:
        own = check_pgbouncer({name: value})
    except ValueError:
        return
    assert set(ini_lines(own)) - set(ini_lines({})) == {f"{name.lower()} = {value.strip()}"}
