"""A minimal operator: it tells members who the primary is, and moves the role. Standard library only.

export PGPOD_TOKEN=… PGPOD_CONTROL_PLANE_TOKEN=…
python3 example_operator.py serve SERVICE --members A B C --record FILE
python3 example_operator.py switchover SERVICE [--candidate NAME]
python3 example_operator.py failover SERVICE [--candidate NAME]

SERVICE is host:port, and reaches any one member. No member's own address is ever called.
Before a failover, make sure that the old primary is stopped.
"""

import argparse
import hmac
import json
import os
import sys
import threading
import time
import uuid
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

RECORD_VERSION = 1
PATIENCE_SECONDS = 300


def call(address: str, method: str, path: str, body: Any = None, key: str = "", timeout: float = 15) -> Any:
    """An agent's JSON. Raises `OSError` if no agent answered."""
    headers = {"Authorization": f"Bearer {os.environ['PGPOD_TOKEN']}", "Idempotency-Key": key} if key else {}
    connection = HTTPConnection(address, timeout=timeout)
    try:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        reply = connection.getresponse()
        if not reply.getheader("Pgpod-Member"):
            raise OSError(f"a proxy answered {reply.status}")
        return json.load(reply)
    except HTTPException as error:
        raise OSError(repr(error)) from error
    finally:
        connection.close()


class ControlPlane:
    """Remembers the primary, and the system ID, which keeps blank volumes from running initdb again."""

    def __init__(self, service: str, members: list[str], record: Path) -> None:
        self.service, self.members, self.record = service, members, record
        self.lock = threading.Lock()
        self.known = {"version": RECORD_VERSION, "primary": members[0], "systemID": None, "timeLineID": 0}
        if record.exists():
            self.known = json.loads(record.read_text())
        if self.known["version"] != RECORD_VERSION:
            sys.exit(f"{record} was written by another version of this program; run that one")

    def answer(self, question: dict[str, Any]) -> dict[str, Any]:
        try:
            cluster = call(self.service, "GET", "/cluster", timeout=2)
        except OSError:
            cluster = {"members": []}
        with self.lock:
            for member in cluster["members"]:
                # This includes a primary that waits for this answer: it may have been promoted and restarted since the
                # last check.
                if member.get("intendedRole") == "primary":
                    self.remember(member)
            if question["address"] == self.known["primary"] and not self.known["systemID"]:
                # Take only the system ID, since the first primary may by now be a replica on a later timeline.
                self.remember(question | {"timeLineID": 1})
            return {"primary": self.known["primary"], "members": self.members, "systemID": self.known["systemID"]}

    def remember(self, primary: dict[str, Any]) -> None:
        if not primary.get("systemID") or self.known["systemID"] not in (None, primary["systemID"]):
            return
        if primary["timeLineID"] > self.known["timeLineID"]:
            known = self.known | {key: primary[key] for key in ("systemID", "timeLineID")}
            known["primary"] = primary["address"]
            draft = self.record.with_suffix(".new")
            with draft.open("w") as file:
                json.dump(known, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.record)
            self.known = known


def serve(plane: ControlPlane, host: str, port: int) -> None:
    expected = f"Bearer {os.environ['PGPOD_CONTROL_PLANE_TOKEN']}".encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected):
                return self.send_error(401)
            try:
                answer = plane.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            except (ValueError, KeyError, TypeError):
                return self.send_error(400, "expected the JSON that a member posts")
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())
            return None

    server = ThreadingHTTPServer((host, port), Handler)
    print(f"listening on port {port}", flush=True)
    server.serve_forever()


def insist(service: str, method: str, path: str, body: Any = None) -> Any:
    """Repeats a call until it is over. The key makes each repeat join the first, whichever member it reaches."""
    key, deadline = str(uuid.uuid4()) if method == "POST" else "", time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            reply = call(service, method, path, body, key)
            problem = reply.get("error")
            if problem and problem["code"] in ("member_unreachable", "outcome_unknown"):
                raise OSError(problem["message"])
        except OSError as error:
            print(f"trying again: {error}", file=sys.stderr)
            time.sleep(0.5)
            continue
        if problem:
            sys.exit(problem["message"])
        if reply.get("state") != "running":
            return reply
    raise OSError(f"{path} gave no result in time")


def switchover(service: str, candidate: str | None) -> None:
    cluster = insist(service, "GET", "/cluster")
    primary = next((member for member in cluster["members"] if member["address"] == cluster["primary"]), None)
    if not primary:
        sys.exit("there is no primary to switch over from; fail over")
    body = {"candidate": candidate, "expectedTimeLineID": primary["timeLineID"]}
    insist(service, "POST", "/cluster/switchover", body)


def failover(service: str, candidate: str | None) -> None:
    cluster = insist(service, "GET", "/cluster")
    if cluster["primary"]:
        sys.exit(f"{cluster['primary']} is still the primary; switch over, or stop it first")
    replicas = [member for member in cluster["members"] if member.get("receivedLsn")]
    chosen = max((one for one in replicas if candidate in (None, one["name"])), key=wal_received, default=None)
    if not chosen:
        sys.exit(f"{candidate or 'no member'} {'is not' if candidate else 'is'} a running replica")
    guards = {"member": chosen["name"], "forward": True, "expectedTimeLineID": chosen["timeLineID"]}
    insist(service, "POST", "/pg/promote", guards | {"force": True})
    for other in replicas:
        if other is not chosen:
            body = {"member": other["name"], "forward": True, "primary": chosen["address"]}
            insist(service, "POST", "/pg/demote", body)


def wal_received(member: dict[str, Any]) -> tuple[int, ...]:
    return member["timeLineID"], *(int(half, 16) for half in member["receivedLsn"].split("/"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["serve", "switchover", "failover"])
    parser.add_argument("service")
    parser.add_argument("--members", nargs="+", help="each one's host:port; the first founds the cluster")
    parser.add_argument("--record", type=Path, default=Path("cluster.json"))
    parser.add_argument("--host", default="")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--candidate")
    options = parser.parse_args()
    token = "PGPOD_CONTROL_PLANE_TOKEN" if options.command == "serve" else "PGPOD_TOKEN"
    if not os.environ.get(token):
        parser.error(f"set {token} to what the members have")
    if options.command == "serve" and not options.members:
        parser.error("serve needs --members")
    try:
        if options.command == "serve":
            serve(ControlPlane(options.service, options.members, options.record), options.host, options.port)
        else:
            (switchover if options.command == "switchover" else failover)(options.service, options.candidate)
            print(f"the primary is now {insist(options.service, 'GET', '/cluster')['primary']}")
    except OSError as error:
        sys.exit(f"{options.command} failed: {error}; try `pgpod doctor {options.service}`")


if __name__ == "__main__":
    main()
