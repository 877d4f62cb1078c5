"""First starts that work with the official postgres image."""

import subprocess

import psycopg
import pytest

from agent.postgres.access import NEW_HBA, after_init_scripts
from agent.system.account import Account
from tests.harness.tools import need_root, program

SCRIPTS = {
    "1-functions.sh": """
        docker_process_sql <<<"create table ran (n serial, what text); insert into ran (what) values ('function')"
        "${psql[@]}" -c "insert into ran (what) values ('array')"
        file_env FROM_FILE
        note() { docker_process_sql -v what="$1" <<<"insert into ran (what) values (:'what')"; }
        words=("two words")
        export PGOPTIONS="-c my.option=exported"
    """,
    "2-early-exit.sh": 'note "${words[0]}"; note "$FROM_FILE"; exit 0',
    "3-restart.sh": """
        docker_process_sql -c "alter system set max_connections = 41"
        pg_ctl -D "$PGDATA" -m fast -w restart
        note "$(psql -h "$PGPOD_SOCKET_DIR" -Atc "show max_connections")"
    """,
    "4-program.sh": """#!/bin/sh
        pg_ctl -w -o "-c max_prepared_transactions=7" restart
    """,
    "4b-final-path.sh": """
        echo "work_mem = 6MB" >> "$FINAL/postgresql.conf"
        sed -i 's/^work_mem = 6MB/work_mem = 7MB/' "$FINAL/postgresql.conf"
        echo "a key" > "$FINAL/server.key"
    """,
    "5.sql": """insert into ran (what) values
        (current_setting('max_prepared_transactions')), (current_setting('my.option')),
        (current_setting('listen_addresses'));
        create role reader login password 'the-readers';
    """,
}


def write_scripts(member, scripts):
    directory = member.env["PGPOD_INIT_DIR"] = member.directory / "init"
    directory.mkdir(exist_ok=True)
    for name, text in scripts.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o755 if text.startswith("#!") else 0o644)


@pytest.mark.core
def test_initdbs_auth_and_scripts_that_use_the_images_shell_and_restart_the_server(cluster):
    a = cluster.add("a", POSTGRES_INITDB_ARGS="--auth=scram-sha-256 --no-sync", POSTGRES_DATABASE="shop")
    sockets = a.env["PGPOD_SOCKET_DIR"] = a.directory / "sockets"
    Account.for_data(a.pgdata).make_directory(sockets)
    (a.directory / "value").write_text("from a file\n")
    a.env["FROM_FILE_FILE"] = a.directory / "value"
    a.env["FINAL"] = a.pgdata
    write_scripts(a, SCRIPTS)

    a.start().wait_ready()

    ran = [what for (what,) in a.sql("select what from ran order by n")]
    assert ran == ["function", "array", "two words", "from a file", "41", "7", "exported", ""]
    assert (a.value("show max_connections"), a.value("show work_mem")) == ("41", "7MB")
    assert (a.pgdata / "server.key").exists() and not any(path.is_symlink() for path in a.pgdata.iterdir())
    assert "socket" not in (a.pgdata / "postgresql.auto.conf").read_text()
    assert "automatic recovery" not in a.logs()
    assert "POSTGRES_DATABASE is not a setting" in a.logs()
    assert a.value("select user", host=str(sockets), user="reader", password="the-readers") == "reader"
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        a.connect(host=str(sockets), user="reader", password="another")


def test_a_failure_in_a_pipe_counts_and_md5_passwords_work_and_no_password_stays_none(cluster):
    a = cluster.add("a", POSTGRES_INITDB_ARGS="--auth-local=md5 --no-sync", POSTGRES_PASSWORD=None)
    write_scripts(a, {"1.sh": f"touch {a.pgdata}/stray; pg_ctl -w restart; gzip -dc /no/dump.gz | psql"})
    assert a.start("bootstrap").process.wait(60) == 1
    assert "dump.gz" in a.records()[-1]["message"] and list(a.pgdata.iterdir()) == []

    write_scripts(a, {"1.sh": "psql -c \"create role reader superuser login password 'the-readers'\""})
    a.start().wait_ready()
    stored = "select rolname, left(rolpassword, 3) from pg_authid where rolsuper order by 1"
    assert a.sql(stored, user="reader", password="the-readers") == [("postgres", None), ("reader", "md5")]


@pytest.mark.parametrize(("major", "is_refused"), [(17, False), (18, True)])
def test_from_18_a_volume_at_the_former_place_is_refused_even_if_empty(cluster, major, is_refused):
    need_root()
    a = cluster.add("a", POSTGRES_INITDB_ARGS="--no-such-option")
    a.env["PGDATA"], former = a.directory / f"{major}/docker", a.directory / "data"
    former.mkdir()
    mounted = [program("unshare"), "--mount", "sh", "-c", 'mount --bind "$0" "$0" && exec "$@"', former]

    done = subprocess.run(
        [*mounted, *a.program, "bootstrap"], env=a.environment, cwd="/", capture_output=True, text=True, timeout=60
    )

    assert done.returncode == (2 if is_refused else 1)
    assert (f"mount it at {a.directory}" if is_refused else "no-such-option") in done.stdout + done.stderr
    assert a.pgdata.parent.exists() != is_refused


def test_a_script_that_narrows_the_closing_rule_is_obeyed(cluster):
    a = cluster.add("a", POSTGRES_INITDB_ARGS="--no-sync")
    write_scripts(a, {"tls-only.sh": 'sed -i "s/^host all all all/hostssl all all all/" "$PGDATA/pg_hba.conf"'})
    a.start().wait_ready()
    with pytest.raises(psycopg.OperationalError, match=r"no pg_hba\.conf entry"):
        a.sql("select")


def test_rules_that_scripts_append_count_and_those_that_trust_are_named():
    rule, appended = "host all all all md5", "host all bob all reject\nhost all all 0.0.0.0/0 trust\n"
    text, trusting = after_init_scripts(f"{NEW_HBA}{rule}\n{appended}", rule, keeps_rule=False)
    assert (text, trusting) == (NEW_HBA + appended, ["host all all 0.0.0.0/0 trust"])
