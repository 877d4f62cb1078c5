"""A member's configuration through a rewind, an unasked clone and a backup."""

import io
import itertools
import os
import shutil
import tarfile

import pytest

from agent.archive.backup.stream import linked_configuration
from agent.postgres import own_configuration
from tests.harness.disk import killed_at, new_layout, write

OWN = {
    "postgresql.conf": "include_dir 'conf.d'\ninclude 'tune.cfg'\ninclude_if_exists 'absent.cfg'\ninclude_dir 'empty'",
    "postgresql.auto.conf": "work_mem = '77MB'\nssl_key_file = 'tls/key'",
    "conf.d/a.conf": "include '../deep/b.cfg'",
    "deep/b.cfg": "jit = off",
    "tune.cfg": "temp_buffers = 11MB",
    "pg_hba.conf": "host all @banned all reject\ninclude rules.txt",
    "banned": "intern, @more",
    "more": "guest",
    "rules.txt": "host all app all md5",
    "tls/key": "secret",
}


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def fill(directory, files):
    for name, text in files.items():
        write(directory / name, text)


def contents(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


def test_the_own_files_replace_the_primary_s_wherever_that_is_killed(tmp_path):
    for change in itertools.count():
        layout, etc = new_layout(tmp_path / str(change)), tmp_path / str(change) / "etc"
        data = layout.pgdata
        fill(data, OWN | {"base/1": "old"})
        fill(etc, {"b.cfg": "the primary's", "ident": "own"})
        (data / "pg_ident.conf").symlink_to(etc / "ident")
        own_configuration.save(layout)

        shutil.rmtree(data)
        theirs = (
            "postgresql.conf",
            "pg_hba.conf",
            "pg_ident.conf",
            "conf.d/z.conf",
            "absent.cfg",
            "pgpod_closing_rule",
        )
        fill(data, dict.fromkeys(theirs, "# the primary's") | {"base/1": "new"})
        (data / "deep").symlink_to(etc)
        with killed_at(change) as struck:
            own_configuration.put_back(layout)
        own_configuration.put_back(layout)
        assert contents(data) == OWN | {"base/1": "new", "pg_ident.conf": "own"}, change
        assert (data / "pg_ident.conf").is_symlink() and (etc / "b.cfg").read_text() == "the primary's"
        assert not own_configuration.is_saved(layout)
        if not struck:
            break
    assert change > 10


def test_a_backup_holds_all_linked_configuration_and_no_linked_key(tmp_path):
    data, etc = tmp_path / "data", tmp_path / "etc"
    fill(etc, OWN | {"dump.sql": "no configuration"})
    (etc / "empty").mkdir()
    data.mkdir()
    for path in etc.iterdir():
        (data / path.name).symlink_to(path)
    with tarfile.open(fileobj=io.BytesIO(b"".join(linked_configuration(data)))) as tar:
        files = {entry.name: tar.extractfile(entry).read().decode() for entry in tar if entry.isreg()}
        assert tar.getmember("empty").isdir()
    assert files == {name: text for name, text in OWN.items() if name != "tls/key"}
