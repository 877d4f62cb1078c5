"""Moving data that lies in several places, with a kill before each change to the disk."""

import itertools
import os
import shutil
from dataclasses import replace

import pytest

from agent.host.free_space import shortage_for_clone
from agent.postgres import data_directory, locations
from agent.postgres.layout import Layout
from agent.settings.load import SettingsSource
from agent.wire.errors import ConfigError, OperationalError
from tests.harness.disk import killed_at, new_layout, write

SEGMENT = "000000010000000000000001"
TABLE = "PG_15_202209061/5/16385"


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def stage(layout, text):
    """As pg_basebackup does, with one tablespace outside PGDATA and one inside."""
    data_directory.clear_staging(layout, makes_own_tablespaces=True)
    staging = layout.staging
    write(staging / "PG_VERSION", "15\n")
    write(staging / "base/5/1", text)
    (staging / "pg_tblspc").mkdir()
    if wal := locations.stage_wal(layout):
        (staging / "pg_wal").symlink_to(wal)
    for oid, location in (("1", layout.pgdata.with_name("space")), ("2", layout.pgdata / "inner")):
        (staging / "pg_tblspc" / oid).symlink_to(locations.stage_tablespace(layout, location, 15))
        write(staging / "pg_tblspc" / oid / TABLE, text)
    write(staging / "pg_wal" / SEGMENT, text)
    write(staging / "pg_wal/archive_status" / f"{SEGMENT}.ready", text)


def make(layout, text):
    stage(layout, text)
    data_directory.move_in(layout)


def contents(data):
    wal = (f"pg_wal/{SEGMENT}", f"pg_wal/archive_status/{SEGMENT}.ready")
    return {(data / name).read_text() for name in ("base/5/1", f"pg_tblspc/1/{TABLE}", f"pg_tblspc/2/{TABLE}", *wal)}


def replace_data(layout):
    """What the loop does, from wherever it finds itself."""
    if data_directory.is_moving(layout):
        data_directory.finish_moving(layout)
    if data_directory.entries(layout.pgdata) and contents(layout.pgdata) == {"old"}:
        data_directory.move_out(layout)
    if not data_directory.entries(layout.pgdata):
        make(layout, "new")


def test_replacing_the_data_can_be_killed_anywhere(tmp_path):
    for change in itertools.count():
        root = tmp_path / str(change)
        layout = new_layout(root)
        make(layout, "old")
        write(root / "space/PG_14_202107181/1", "another version's")
        with killed_at(change) as struck:
            replace_data(layout)
        replace_data(layout)
        (copy,) = data_directory.set_aside_copies(layout)
        assert (contents(layout.pgdata), contents(copy)) == ({"new"}, {"old"}), change
        assert [link.readlink() for link in locations.links(layout.pgdata)] == [
            root / "wal",
            root / "space",
            root / "data/inner",
        ]
        assert len(data_directory.newest_set_aside(layout)) == 3
        data_directory.discard_set_aside(layout)
        assert not [path for path in root.rglob("*") if path.is_file() and path.read_text() == "old"]
        assert (root / "space/PG_14_202107181/1").exists() and (root / "wal/lost+found").exists()
        if not struck:
            break
    assert change > 30


@pytest.mark.parametrize("former", [None, "former"])
def test_moving_the_wal_can_be_killed_anywhere(tmp_path, former):
    for change in itertools.count():
        root = tmp_path / str(change)
        layout = new_layout(root)
        make(replace(layout, wal_dir=former and root / former), "old")
        assert data_directory.is_moving(layout)
        with killed_at(change) as struck:
            data_directory.finish_moving(layout)
        if data_directory.is_moving(layout):
            data_directory.finish_moving(layout)
        assert not data_directory.is_moving(layout)
        assert (layout.wal.readlink(), contents(layout.pgdata)) == (root / "wal", {"old"}), change
        assert list(root.rglob(SEGMENT)) == [root / "wal" / SEGMENT]
        if not struck:
            break
    assert change > 8


def test_what_was_set_aside_leaves_the_locations_before_a_rewind(tmp_path):
    for change in itertools.count():
        layout = new_layout(tmp_path / str(change))
        make(layout, "old")
        replace_data(layout)
        with killed_at(change) as struck:
            locations.protect_set_aside_from_rewind(layout)
        locations.protect_set_aside_from_rewind(layout)
        assert not locations.set_aside_parts(layout)
        assert contents(data_directory.set_aside_copies(layout)[0]) == {"old"}, change
        if not struck:
            break


def test_a_linked_pg_wal_is_kept_with_no_setting(tmp_path):
    layout = new_layout(tmp_path)
    make(layout, "old")
    replace_data(replace(layout, wal_dir=None))
    assert (layout.wal.readlink(), contents(layout.pgdata)) == (tmp_path / "wal", {"new"})


def test_what_outlives_the_data_volume_is_set_aside_by_a_clone_and_stops_initdb(tmp_path):
    layout = new_layout(tmp_path)
    make(layout, "old")
    shutil.rmtree(layout.pgdata), shutil.rmtree(layout.state)
    layout.state.mkdir()
    with pytest.raises(OperationalError, match="a cluster has been here"):
        locations.stage_wal(layout, may_set_aside=False)
    make(layout, "new")
    wal, space = sorted(locations.set_aside_parts(layout), reverse=True)
    assert (wal / SEGMENT).read_text() == (space / TABLE).read_text() == "old"


def test_the_files_of_another_member_or_of_nobody_known_are_left_alone(tmp_path):
    layout, other = new_layout(tmp_path), replace(new_layout(tmp_path / "b", "b"), wal_dir=tmp_path / "wal")
    make(layout, "old")
    with pytest.raises(OperationalError, match="used by the member a"):
        locations.stage_wal(other)
    locations.mark_as_used(other, tmp_path / "space")
    with pytest.raises(OperationalError, match="used by the member b"):
        data_directory.move_out(layout)
    write(tmp_path / "unknown" / TABLE, "somebody's")
    with pytest.raises(OperationalError, match="not known to be this member's"):
        locations.stage_tablespace(layout, tmp_path / "unknown", 15)
    assert contents(layout.pgdata) == {"old"} and (tmp_path / "unknown" / TABLE).exists()


def test_a_member_may_change_its_name(tmp_path):
    layout = new_layout(tmp_path)
    make(layout, "old")
    replace_data(replace(layout, member="renamed"))
    assert contents(layout.pgdata) == {"new"}


def test_a_tablespace_counts_towards_the_room_that_a_clone_needs(tmp_path):
    layout = new_layout(tmp_path)
    make(layout, "old")
    assert shortage_for_clone(layout, 0, 1 << 20) is None
    os.truncate(tmp_path / "space" / TABLE, 2 * shutil.disk_usage(tmp_path).free)
    assert "are free" in shortage_for_clone(layout, 0, 1 << 20)
    (tmp_path / "space" / TABLE).unlink()


@pytest.mark.parametrize("arguments", ["--waldir=/w", "-k --waldir /w/", "-X /w", "-X/w", "--wald=/w --wal-segsize=1"])
def test_initdb_s_argument_names_the_wal_directory(arguments):
    assert str(Layout.of(SettingsSource({"PGDATA": "/d", "POSTGRES_INITDB_ARGS": arguments}).load()).wal_dir) == "/w"


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({"POSTGRES_INITDB_ARGS": "--waldir=wal"}, "absolute"),
        ({"POSTGRES_INITDB_ARGS": "--waldir=/v"}, "overlaps PGDATA"),
        ({"POSTGRES_INITDB_ARGS": "--waldir=/v/d/wal"}, "overlaps PGDATA"),
        ({"POSTGRES_INITDB_ARGS": "--waldir=/w", "PGPOD_ARCHIVE": "/w/archive"}, "overlaps PGPOD_ARCHIVE"),
    ],
)
def test_a_wal_directory_that_cannot_work_is_refused(environ, words):
    with pytest.raises(ConfigError, match=words):
        SettingsSource({"PGDATA": "/v/d"} | environ).load()
