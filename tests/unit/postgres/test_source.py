"""PGPOD_STANDBY_OF, and the configuration that comes with a copy of the source."""

import pytest

from agent.host.preparation import check_files
from agent.postgres.conf_files import read_settings
from agent.postgres.source_address import is_archive, parse_source
from agent.postgres.source_configuration import adapt_to_this_member
from agent.settings.load import SettingsSource
from agent.system.account import Account
from agent.wire.errors import ConfigError


@pytest.mark.parametrize(
    "text",
    [
        "host=one,::1 port=5433,5432 user=r password='s3cr3t://' sslmode=require target_session_attrs=read-write",
        "postgresql://r:s3cr3t%3A%2F%2F@one:5433,[::1]/?sslmode=require",
    ],
)
def test_a_string_and_a_uri_name_the_same_hosts(text):
    source = parse_source(text)
    assert not is_archive(text) and list(source.hosts) == ["one:5433", "[::1]:5432"]
    assert (source.user, source.password, source.options) == ("r", "s3cr3t://", {"sslmode": "require"})
    assert "s3cr3t" not in repr(source)


@pytest.mark.parametrize(
    ("text", "more", "words"),
    [
        ("host=a password='s3cr3t", {}, "cannot be read"),
        ("s3cr3t", {}, "cannot be read"),
        ("host=a password=s3cr3t", {}, "names no user"),
        ("user=r password=s3cr3t", {}, "names no host"),
        ("host=a,b,c port=1,2 user=r", {}, "ports than hosts"),
        ("host=a port=s3cr3t user=r", {}, "no number"),
        ("host=a user=r sslpassword=s3cr3t", {}, "sslpassword"),
        ("s3://key:s3cr3t@bucket/prefix", {}, "credentials"),
        ("/archive", {"PGPOD_ARCHIVE": "/archive"}, "an archive of its own"),
        ("/archive", {"PGPOD_STANDBY_SLOT": "site"}, "has no slots"),
        ("host=a user=r", {"PGPOD_STANDBY_SLOT": "pgpod_site"}, "as its own"),
        ("host=a user=r", {"PGPOD_RESTORE_FROM": "/archive"}, "keep one"),
        ("", {"PGPOD_STANDBY_SLOT": "site"}, "without PGPOD_STANDBY_OF"),
    ],
)
def test_a_bad_source_is_refused_without_being_quoted(text, more, words):
    with pytest.raises(ConfigError, match=words) as refused:
        check_files(SettingsSource({"PGDATA": "/data", "PGPOD_STANDBY_OF": text} | more, None).load())
    assert "s3cr3t" not in str(refused.value)


def test_a_copy_neither_archives_to_its_source_nor_needs_that_machine_s_files(tmp_path):
    (tmp_path / "postgresql.conf").write_text("archive_mode = on\nhba_file = '/elsewhere/hba'\ninclude 'custom.conf'\n")
    (tmp_path / "custom.conf").write_text(
        "archive_mode = 'always'\narchive_command = '/controller/manager wal-archive %p'\nwork_mem = '9MB'\n"
        "ssl = 'on'\nssl_cert_file = '/controller/certificates/server.crt'\n"
    )
    (tmp_path / "postgresql.auto.conf").write_text("restore_command = 'x'\nmax_connections = '300'\n")
    adapt_to_this_member(tmp_path, Account.for_data(tmp_path))
    assert list(read_settings(tmp_path / "postgresql.conf")) == ["work_mem"]
    assert list(read_settings(tmp_path / "postgresql.auto.conf")) == ["max_connections"]
