"""`parameters` and `pg_hba` change under a running member, and a bad edit harms nothing."""

import json
import os
import signal
from contextlib import contextmanager

import pytest

from tests.harness.outside import Scrape, Volume, can_log_in, pgpod
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import until


def show(member, name):
    return member.value("SELECT current_setting(%s, true)", [name])


def parameters(**values):
    return json.dumps({"parameters": {name: str(value) for name, value in values.items()}})


@pytest.mark.core
def test_an_edit_counts_however_it_arrives(cluster):
    volume = Volume(cluster.root / "settings", file=parameters(work_mem="5MB"))
    member = cluster.lone(PGPOD_CONFIG=volume["file"], PGPOD_APP_USER="app", PGPOD_APP_PASSWORD="app-secret")
    started = member.sql("SELECT pg_postmaster_start_time()")
    assert show(member, "work_mem") == "5MB"

    volume.update(file=parameters(work_mem="6MB"))
    until(lambda: show(member, "work_mem") == "6MB", "a swapped ConfigMap counts")

    (volume.directory / "file").write_text(parameters(work_mem="7MB"))
    member.send_signal(signal.SIGHUP)
    until(lambda: show(member, "work_mem") == "7MB", "SIGHUP counts")

    volume.update(file="pg_hba: [host all app all reject]")
    member.post("/pg/reload").ok()
    assert show(member, "work_mem") == "4MB"
    assert not can_log_in(member, "app", "app-secret")

    note = "it's \\ text'\nwork_mem = '99MB' # ü"
    volume.update(file=parameters(**{"app.note": note, "temp_buffers": "9MB", "shared_buffers": "24MB"}))
    result = member.post("/pg/reload").ok()["result"]
    assert "temp_buffers" in result["applied"] and "shared_buffers" not in result["applied"]
    assert result["pendingRestart"] == member.status()["pendingRestartSettings"] == ["shared_buffers"]
    assert (show(member, "app.note"), show(member, "work_mem")) == (note, "4MB")
    assert Scrape(member)("settings_pending_restart") == 1
    assert "waiting for a restart: shared_buffers" in pgpod("status", "--address", member.address).stdout
    assert member.sql("SELECT pg_postmaster_start_time()") == started

    member.post("/pg/restart").ok()
    assert show(member, "shared_buffers") == "24MB"
    until(lambda: not member.status()["pendingRestart"], "nothing waits for a restart")

    for more, pending in (({"max_files_per_process": 500}, ["max_files_per_process"]), ({}, [])):
        volume.update(file=parameters(shared_buffers="24MB", **more))
        assert member.post("/pg/reload").ok()["result"]["pendingRestart"] == pending

    volume.update(file=parameters(shared_buffers="24MB", max_files_per_process=500))
    member.post("/pg/reload").ok()
    member.post("/pg/restart").ok()
    volume.update(file=parameters(shared_buffers="24MB"))
    assert member.post("/pg/reload").ok()["result"]["pendingRestart"] == ["max_files_per_process"]


BAD_EDITS = {
    "parameters: [": "not YAML",
    parameters(work_mem="9MB", work_men="1MB"): "work_men",
    parameters(work_mem="plenty"): "plenty",
    parameters(work_mem="9MB", port=1): "port belongs to the agent",
    "pg_hba: [host all all 10.0.0.0/99 trust]": "10.0.0.0/99",
    "pg_hba: [host all all all thrust]": "thrust",
}


@pytest.mark.core
def test_a_bad_edit_leaves_the_last_good_settings_running(cluster):
    volume = Volume(cluster.root / "settings", file=parameters(work_mem="5MB"))
    member = cluster.lone(PGPOD_CONFIG=volume["file"])
    for edit, words in BAD_EDITS.items():
        volume.update(file=edit)
        reply = member.post("/pg/reload")
        assert reply.status >= 400 and words in reply.body["error"]["message"], (edit, reply.body)
        assert words in member.status()["settingsError"]
        assert show(member, "work_mem") == "5MB"

    member.post("/pg/restart").ok()
    assert (show(member, "work_mem"), Scrape(member)("settings_valid")) == ("5MB", 0)
    assert member.get("/readyz").status == 200

    # Only a start shows that these are bad.
    for edit, words in (
        ({"shared_preload_libraries": "absent"}, "absent"),
        ({"max_connections": 2}, "max_connections"),
    ):
        volume.update(file=parameters(work_mem="5MB", **edit))
        member.post("/pg/reload").ok()
        member.post("/pg/restart")
        assert words in member.wait_ready().status()["settingsError"]

    volume.update(file=parameters(work_mem="6MB"))
    until(lambda: show(member, "work_mem") == "6MB" and not member.status()["settingsError"], "the mended file counts")
    assert Scrape(member)("settings_valid") == 1


@contextmanager
def starting(member):
    """Holds PostgreSQL in its start: it blocks on a pipe that stands in for a file that recovery reads."""
    member.post("/pg/fence").ok()
    file = member.pgdata / "pg_logical" / "replorigin_checkpoint"
    real = file.rename(file.with_suffix(".away"))
    os.mkfifo(file)
    file.chmod(0o644)
    member.post("/pg/unfence?wait=0")
    with file.open("wb") as pipe:
        real.replace(file)
        yield
        pipe.write(file.read_bytes())
    member.wait_ready()
    until(lambda: all(found["state"] != "running" for found in member.get("/operations").body), "it is unfenced")


def test_an_edit_is_judged_in_the_end_though_its_check_fails_or_the_server_is_starting(cluster):
    bindir, killed = cluster.root / "bin", cluster.root / "checks-are-killed"
    bindir.mkdir()
    for real in postgres_bindir().iterdir():
        if real.name != "postgres":
            (bindir / real.name).symlink_to(real)
    script = f'[ "$1" = -C ] && [ -e {killed} ] && kill -KILL $$\nexec {postgres_bindir()}/postgres "$@"'
    (bindir / "postgres").write_text(f"#!/bin/sh\n{script}\n")
    (bindir / "postgres").chmod(0o755)
    volume = Volume(cluster.root / "settings", file=parameters(work_mem="5MB"))
    member = cluster.lone(PGPOD_CONFIG=volume["file"], PGPOD_BINDIR=bindir)

    def edit(text):
        reloads = member.logs().count("reloaded the settings")
        volume.update(file=text)
        member.send_signal(signal.SIGHUP)
        until(lambda: member.logs().count("reloaded the settings") > reloads, "the edit is taken")

    killed.touch()
    volume.update(file=parameters(work_mem="6MB"))
    assert "will be tried again" in member.post("/pg/reload").message
    assert "will be tried again" in member.status()["settingsError"]
    killed.unlink()
    until(lambda: show(member, "work_mem") == "6MB" and not member.status()["settingsError"], "it is tried again")

    with starting(member):
        edit("pg_hba: [host all all all thrust]")
    member.wait_for(settingsError=lambda error: "thrust" in (error or ""))
    until(lambda: show(member, "work_mem") == "6MB", "the edit is withdrawn whole")

    # Had this been recorded as having started, there would be nothing to fall back to.
    with starting(member):
        edit(parameters(shared_preload_libraries="absent"))
    member.post("/pg/restart")
    assert "absent" in member.wait_ready().status()["settingsError"] and show(member, "work_mem") == "6MB"


@pytest.mark.parametrize("first", ["primary", "replica"])
def test_a_shared_limit_goes_up_and_down_in_any_order_of_restarts(cluster, first):
    volume = Volume(cluster.root / "settings", file=parameters(max_connections=40))
    primary, replica = members = cluster.form(2, PGPOD_CONFIG=volume["file"])

    for limit in (60, 30):
        volume.update(file=parameters(max_connections=limit))
        for member in members:
            assert member.post("/pg/reload").ok()["result"]["pendingRestart"] == ["max_connections"]
        assert primary.status()["pendingRestartForDecrease"] is (limit == 30)
        for member in members if first == "primary" else reversed(members):
            member.post("/pg/restart").ok()
            marker = f"after_{limit}_{members.index(member)}"
            primary.sql(f"CREATE TABLE {marker} ()")
            until(lambda marker=marker: replica.value("SELECT to_regclass(%s)", [marker]), "the replica follows")
        assert show(primary, "max_connections") == str(limit)
        if show(replica, "max_connections") != str(limit):
            # It could not go below its primary then, and must say that it can now.
            assert (first, limit) == ("replica", 30)
            until(lambda: replica.status()["pendingRestartSettings"] == ["max_connections"], "it asks for a restart")
            replica.post("/pg/restart").ok()
        assert show(replica, "max_connections") == str(limit)
