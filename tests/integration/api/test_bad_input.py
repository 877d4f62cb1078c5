"""Bad settings get one line and exit 2. Bad requests get their 4xx, and hold nobody up."""

import http.client
import json

import pytest

from tests.harness.bad_requests import BAD_REQUESTS, NOT_HTTP
from tests.harness.member import TOKEN
from tests.harness.outside import pgpod, raw_connection, request
from tests.harness.ports import free_port
from tests.harness.tools import postgres_bindir


def tree(root):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in root.rglob("*")}


@pytest.mark.parametrize(
    ("files", "env", "words"),
    [
        ({}, {"PGPOD_STOP_TIMEOUT": "0"}, ["PGPOD_STOP_TIMEOUT", "'0'", "30s"]),
        ({"f": "failover:\n  stop_timeout: 5s"}, {"PGPOD_CONFIG": "{root}/f"}, ["failover.stop_timeout", "top level"]),
        ({"f": "parameters: {work_men: 1MB}"}, {"PGPOD_CONFIG": "{root}/f"}, ["work_men"]),
        ({"f": "a: ["}, {"PGPOD_QUERIES": "{root}/f"}, ["PGPOD_QUERIES", "not YAML"]),
        ({"f": "no PEM"}, {"PGPOD_TLS_CERT": "{root}/f", "PGPOD_TLS_KEY": "{root}/f"}, ["PGPOD_TLS_CERT", "PEM"]),
        ({}, {"PGPOD_BINDIR": "{root}"}, ["PGPOD_BINDIR", "bin directory"]),
        ({"data/thesis.tex": "precious"}, {}, ["PGDATA", "thesis.tex", "empty"]),
        ({"data/PG_VERSION": "12\n"}, {}, ["PGDATA", "12", "pg_upgrade"]),
        ({"data": "a file"}, {}, ["PGDATA", "not a directory"]),
    ],
)
def test_a_bad_setting_gets_one_line_and_changes_nothing(cluster, files, env, words):
    root = cluster.root / "place"
    root.mkdir(mode=0o755)
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    before = tree(root)
    usual = {
        "PGDATA": root / "data",
        "PGPOD_BINDIR": postgres_bindir(),
        "PGPOD_LISTEN": f"127.0.0.1:{free_port()}",
        "PGPORT": free_port(),
    }
    done = pgpod("run", **usual | {name: value.format(root=root) for name, value in env.items()})
    [line] = (done.stdout + done.stderr).splitlines()
    assert (done.returncode, [word for word in words if word not in line]) == (2, []), line
    assert tree(root) == before


def test_check_shows_a_windows_file_as_it_was_meant_and_hides_secrets(tmp_path):
    text = "pgdata: /srv/data\r\ncandidate: off\r\npgport: '5433'\r\ntoken: hunter2\r\n"
    (tmp_path / "pgpod.yaml").write_bytes(text.encode("utf-8-sig"))
    done = pgpod("check", "--config", tmp_path / "pgpod.yaml")
    assert done.returncode == 0, done.stderr
    assert "5433" in done.stdout and "hunter2" not in done.stdout


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def test_bad_requests_get_their_4xx_while_slow_ones_wait(cluster):
    member = cluster.lone()
    with raw_connection(member.address) as slow_body, raw_connection(member.address) as slow_head:
        head = f"POST /pg/fence HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 2\r\n\r\n"
        slow_body.sendall(head.encode() + b"{")
        slow_head.sendall(head.encode()[:30])
        with raw_connection(member.address) as hung_up:
            hung_up.sendall(head.encode())

        wrong = []
        for method, path, body, headers, status, code in BAD_REQUESTS:
            found, reply = request(member.address, method, path, body, headers)
            if found != status or f'"code":"{code}"' not in reply.decode():
                wrong.append((method, path, str(body)[:40], headers, found, reply[:200]))
        for garbage in NOT_HTTP:
            with raw_connection(member.address) as connection:
                connection.sendall(garbage)
                if (found := reply_on(connection)[0]) != 400:
                    wrong.append((garbage[:40], found))
        assert wrong == []

        status, reply = reply_on(slow_body)
        assert (status, json.loads(reply)["error"]["code"]) == (408, "request_timeout")
        assert slow_head.recv(100)[:12] in (b"", b"HTTP/1.1 408")

    assert member.status()["phase"] == "running"
    assert "Traceback" not in member.logs() and TOKEN not in member.logs()
