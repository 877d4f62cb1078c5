"""Outside tools in place of the built-in archive."""

import subprocess
from contextlib import contextmanager

import pytest

from agent.archive.storage.store import open_store
from agent.system.account import Account
from tests.harness.archive import SMALL_SEGMENTS, broken, notes, until_archive, until_replayed, write, write_and_archive
from tests.harness.backup_tools import barman_cloud
from tests.harness.minio import Minio
from tests.harness.outside import Scrape
from tests.harness.tools import program
from tests.harness.waiting import until


def test_a_command_that_fails_dies_or_hangs_is_reported(cluster):
    script = cluster.root / "tool.sh"
    script.write_text('echo "no room at https://me:hunter2@host/" >&2; exit 3')
    script.chmod(0o644)
    command = f"TOOL_KEY=hunter2 sh {script} %p"
    member = cluster.lone(PGPOD_ARCHIVE_COMMAND=command, PGPOD_ARCHIVE_COMMAND_TIMEOUT="1s", **SMALL_SEGMENTS)
    member.sql("CREATE TABLE notes (note text)")
    [name] = write(member, "one")
    until_archive(member, state="failing", lastError="PGPOD_ARCHIVE_COMMAND exited with 3: no room at https://host/")
    script.write_text("exit 200")
    until_archive(member, state="failing", lastError="PGPOD_ARCHIVE_COMMAND exited with 200")
    script.write_text("echo connecting >&2; sleep 1000")
    until_archive(member, lastError="PGPOD_ARCHIVE_COMMAND: was stopped at its time limit of 1s: connecting")
    script.write_text('test -f "$1"')
    until_archive(member, state="ok", lastArchivedWAL=name, missingSegments=None, destination="sh")


def through_a_switchover_and_a_fall_behind(old, new, outage):
    """Returns every segment that held a row."""
    old.sql("CREATE TABLE notes (note text)")
    names = write_and_archive(old, "a")
    with outage:
        names += write(old, "b", "c")
        assert until_archive(old, state="failing")["lastError"].startswith("PGPOD_ARCHIVE_COMMAND exited with")
        assert old.post("/cluster/switchover", {"candidate": new.name}).status == 200
        old.wait_for(isWalReceiverActive=True)
    until_archive(old, state="standby", pendingSegments=0)
    until_archive(new, state="ok", pendingSegments=0)
    old.stop()
    for setting in ("wal_keep_size = 0", "max_slot_wal_keep_size = '1MB'"):
        new.sql(f"ALTER SYSTEM SET {setting}")
    new.sql("SELECT pg_reload_conf()")
    missed = write_and_archive(new, "d", "e", "f")
    until(lambda: new.sql("CHECKPOINT") or not (new.pgdata / "pg_wal" / missed[0]).exists(), "the primary recycles")
    old.start()
    old.wait_ready()
    until_replayed(old, new)
    assert notes(old) == [*"abcdef"] and Scrape(old)("archive_fetched_files_total") >= len(missed)
    return names + missed


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.slow
def test_pgbackrest(cluster, is_async):
    account, home = Account.for_data(cluster.root), cluster.root / "pgbackrest"
    for directory in (home, home / "repo"):
        account.make_directory(directory)
    env = {"PGBACKREST_REPO1_PATH": f"{home}/repo", "PGBACKREST_STANZA": "main", "PGBACKREST_LOG_LEVEL_FILE": "off"}
    # The machine's own file may be closed to an ordinary user.
    env["PGBACKREST_CONFIG"] = "/dev/null"
    own = '--pg1-path="$PGDATA" --lock-path="$PGDATA.pgpod/pgbackrest-lock"'
    own += ' --archive-async --spool-path="$PGDATA.pgpod/pgbackrest-spool"' if is_async else ""
    tool = f"{program('pgbackrest')} {own} --archive-timeout=3"
    commands = {
        "PGPOD_ARCHIVE_COMMAND": f"{tool} --compress-type=zst archive-push %p",
        "PGPOD_RESTORE_COMMAND": f"{tool} archive-get %f %p",
    }
    old, new = cluster.form(2, **SMALL_SEGMENTS, **env, **commands)
    user = {"user": account.uid, "group": account.gid} if account.is_other_user else {}
    creating = ["stanza-create", "--no-online", f"--pg1-path={old.pgdata}", f"--lock-path={home}/lock"]
    subprocess.run([program("pgbackrest"), *creating], env=env, check=True, timeout=60, **user)
    names = through_a_switchover_and_a_fall_behind(old, new, broken(home / "repo"))
    assert {*names} <= {path.name[:24] for path in home.glob("repo/archive/main/*/*/*.zst")}


@pytest.mark.slow
def test_barman_cloud(cluster, monkeypatch):
    with Minio(cluster.root / "minio") as minio:
        url = minio.new_url()
        place = f"--endpoint-url {minio.env['AWS_ENDPOINT_URL']} {url} main"
        commands = {
            "PGPOD_ARCHIVE_COMMAND": f"{barman_cloud(cluster.root, 'walarchive')} {place} %p",
            "PGPOD_RESTORE_COMMAND": f"{barman_cloud(cluster.root, 'walrestore')} {place} %f %p",
        }
        old, new = cluster.form(2, **SMALL_SEGMENTS, **minio.env, **commands, AWS_MAX_ATTEMPTS="1")

        @contextmanager
        def outage():
            minio.stop()
            yield
            minio.start()

        names = through_a_switchover_and_a_fall_behind(old, new, outage())
        for name, value in minio.env.items():
            monkeypatch.setenv(name, value)
        assert {*names} <= {*open_store(url).files(f"main/wals/{names[0][:16]}")} | {
            *open_store(url).files(f"main/wals/{names[-1][:16]}")
        }
