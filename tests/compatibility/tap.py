"""Runs the released agent, and notes what it stores and sends. `make_golden` starts it; the names are the release's.

TAP_FILE gets one JSON line for each file that is saved, call to a peer, and write to Kubernetes. While the file
`<TAP_FILE>.refuse-<route>` exists, that route is refused, which brings about the calls that only a failure causes.
With the argument `schemas`, it prints the JSON schemas of the release's models instead.
"""

import json
import os
import sys
from importlib import import_module

MODELS = {
    "intent.json": "agent.member.intent:Intent",
    "members.json": "agent.cluster.known:_Stored",
    "operations.json": "agent.cluster.operations:_History",
    "settings.json": "agent.member.live_settings:_Good",
    "passwords.json": "agent.member.upkeep:_Seen",
    "archive.json": "agent.archive.keeper:Memory",
    "backup.json": "agent.wire.archive:Backup",
    "lease record": "agent.control.lease:LeaseRecord",
    "refusal": "agent.wire.errors:ErrorReply",
}


def print_schemas():
    from agent.api.routes import ROUTES

    models = {name: getattr(import_module(at.split(":")[0]), at.split(":")[1]) for name, at in MODELS.items()}
    for route in ROUTES:
        if route.is_between_members or route.path == "/pg/status":
            models[f"reply of {route.path}"] = route.replies[200]
            if route.request:
                models[f"request of {route.path}"] = route.request
    print(json.dumps({name: model.model_json_schema() for name, model in models.items()}))


def note(kind, **what):
    with open(os.environ["TAP_FILE"], "a") as file:
        file.write(json.dumps({"kind": kind, **what}) + "\n")


def install():
    from agent import client
    from agent.api.handlers import Api
    from agent.control.kubernetes import KubernetesApi
    from agent.system import files
    from agent.wire.errors import Code, Refusal

    write, send, call, dispatch = files.write_atomically, client._Line._send, KubernetesApi.call, Api._dispatch

    def noting_write(path, content, *more, **options):
        write(path, content, *more, **options)
        if path.name in MODELS:
            note("file", name=path.name, content=json.loads(content))

    async def noting_send(line, outgoing):
        reply = await send(line, outgoing)
        request = json.loads(outgoing.body or "null")
        route = {"method": outgoing.method, "path": outgoing.url.path}
        note("peer", **route, request=request, status=reply.status, reply=reply.body)
        return reply

    async def noting_call(api, method, path, body=None, **options):
        answer = await call(api, method, path, body, **options)
        if body and "/leases" in path:
            note("lease", method=method, sent=body, stored=answer)
        elif body:
            note("pod", sent=body)
        return answer

    async def refusing_dispatch(api, request, route):
        if route and os.path.exists(f"{os.environ['TAP_FILE']}.refuse-{route.name}"):
            raise Refusal(Code.BUSY, "a switchover is under way; ask again")
        return await dispatch(api, request, route)

    files.write_atomically, client._Line._send = noting_write, noting_send
    KubernetesApi.call, Api._dispatch = noting_call, refusing_dispatch


if __name__ == "__main__":
    if sys.argv[1] == "schemas":
        print_schemas()
    else:
        from agent.__main__ import main

        install()
        main()
