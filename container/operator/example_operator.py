"""A minimal operator: it tells members who the primary is, and asks for switchovers. Standard library only.

export PGPOD_TOKEN=… PGPOD_CONTROL_PLANE_TOKEN=…
python3 example_operator.py serve SERVICE --members A B C --record FILE
python3 example_operator.py switchover SERVICE [--candidate NAME]

SERVICE is host:port, and reaches any one member.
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


def switchover(service: str, candidate: str | None) -> None:
    cluster = call(service, "GET", "/cluster")
    primary = next((member for member in cluster["members"] if member["address"] == cluster["primary"]), None)
    if not primary:
        sys.exit("there is no primary to switch over from; promote a member")
    # expectedTimeLineID keeps a retry that reaches another member from switching over a second time.
    body = {"candidate": candidate, "expectedTimeLineID": primary["timeLineID"]}
    key, deadline = str(uuid.uuid4()), time.monotonic() + 300
    while time.monotonic() < deadline:
        try:
            # Repeating a request joins the running operation, so this is also how to wait for it.
            reply = call(service, "POST", "/cluster/switchover", body, key)
        except OSError as error:
            print(f"trying again: {error}", file=sys.stderr)
            time.sleep(1)
            continue
        problem = reply.get("error")
        if problem and problem["code"] != "timeline_changed":
            sys.exit(problem["message"])
        if problem or reply["state"] == "succeeded":
            print(f"the primary is now {call(service, 'GET', '/cluster')['primary']}")
            return
    sys.exit(f"no result in time; see GET /operations on {primary['address']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["serve", "switchover"])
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
            switchover(options.service, options.candidate)
    except OSError as error:
        sys.exit(f"{options.command} failed: {error}; try `pgpod doctor {options.service}`")


if __name__ == "__main__":
    main()
