"""Every route, once. The server dispatches from this table, and `/openapi.json` is made from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from agent.wire import peer
from agent.wire.archive import ArchiveStatus, BackupsReply
from agent.wire.errors import ErrorReply
from agent.wire.operations import (
    DemoteRequest,
    Operation,
    PromoteRequest,
    ReinitRequest,
    Request,
    SwitchoverRequest,
)
from agent.wire.status import ClusterReply, ProbeReply, Status


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    name: str
    """The handler's; for a changing call, the operation's kind."""
    summary: str
    replies: Mapping[int, Any]
    """The type of the body, by status. None where it is not one of the models."""
    request: type[BaseModel] | None = None
    query: Mapping[str, str] = field(default_factory=dict)
    """Each parameter, with what it means."""
    also: tuple[str, ...] = ()
    """Further methods that get the same status."""

    @property
    def is_between_members(self) -> bool:
        return self.path.startswith("/peer/")

    @property
    def needs_token(self) -> bool:
        return self.method != "GET" or self.is_between_members


_VERDICT = {200: ProbeReply, 503: ProbeReply}
_OUTCOMES = dict.fromkeys((200, 202, 500), Operation) | dict.fromkeys((400, 401, 408, 409, 413), ErrorReply)
_WAIT = {"wait": "How long to wait for the operation before answering 202, such as `0`, `30s` or `5m`. Default `10s`."}


def _read(path: str, name: str, summary: str, replies: Mapping[int, Any]) -> Route:
    return Route("GET", path, name, summary, replies, also=("HEAD",))


def _role(path: str, name: str, summary: str, **query: str) -> Route:
    replies = _VERDICT | ({400: ErrorReply} if query else {})
    return Route("GET", path, name, summary, replies, query=query, also=("HEAD", "OPTIONS"))


def _change(path: str, summary: str, request: type[Request] = Request) -> Route:
    return Route("POST", path, path.rpartition("/")[2], summary, _OUTCOMES, request, _WAIT)


def _peer(name: str, request: type[BaseModel], reply: type[BaseModel], summary: str) -> Route:
    return Route("POST", f"/peer/v1/{name}", name.replace("-", "_"), summary, {200: reply}, request)


ROUTES = (
    _read("/pg/status", "status", "This member's state; 503 while PostgreSQL is away", {200: Status, 503: Status}),
    _read("/pg/archive", "archive", "How archiving is going", {200: ArchiveStatus}),
    _read("/pg/backups", "backups", "Base backups, and the window that can be restored", {200: BackupsReply}),
    _read("/cluster", "cluster", "The primary, and every member's status", {200: ClusterReply}),
    _read("/healthz", "alive", "200 while the agent works, whatever PostgreSQL does", {200: ProbeReply}),
    _read("/startupz", "alive", "The same, for a startup probe", {200: ProbeReply}),
    _read("/readyz", "ready", "200 when clients should be sent here", _VERDICT),
    _role("/primary", "primary", "200 on a running primary"),
    _role("/replica", "replica", "200 on a ready replica", lag="The most it may be behind, such as `16MB`."),
    _role("/read-only", "ready", "200 on a ready member of either role"),
    _read("/metrics", "metrics", "Prometheus metrics", {200: None}),
    _read("/operations", "operations", "Recent operations, newest first", {200: list[Operation]}),
    _read("/operations/{id}", "operation", "One operation", {200: Operation, 404: ErrorReply}),
    _read("/openapi.json", "openapi", "This API, as OpenAPI", {200: None}),
    _change("/pg/promote", "Become the primary, after fetching what other members have", PromoteRequest),
    _change("/pg/demote", "Stop writes and follow another member", DemoteRequest),
    _change("/cluster/switchover", "Move the primary's role, losing nothing", SwitchoverRequest),
    _change("/pg/fence", "Keep PostgreSQL down, across restarts too"),
    _change("/pg/unfence", "Let PostgreSQL run again"),
    _change("/pg/restart", "Restart PostgreSQL"),
    _change("/pg/reload", "Read the settings again"),
    _change("/pg/reinit", "Set a replica's data aside and clone again", ReinitRequest),
    _change("/pg/backup", "Take a base backup now"),
    _change("/pg/archive/adopt", "Become the owner of an archive that another copy of this cluster wrote"),
    Route("GET", "/peer/v1/ping", "alive", "Proves the token, and changes nothing", {200: ProbeReply}),
    _change("/peer/v1/switchover", "A switchover that a replica passes on to the primary", SwitchoverRequest),
    _peer("news", peer.Report, peer.Report, "Exchanges reports"),
    _peer("join", peer.JoinRequest, peer.Report, "Prepares for the caller's clone or rewind"),
    _peer("pledge", peer.VoteRequest, peer.Report, "Supports the caller's promotion"),
    _peer("release", peer.ReleaseRequest, ProbeReply, "Ends that support"),
    _peer("take-over", peer.TakeOverRequest, peer.Report, "Takes the role from a primary that has shut down"),
    _peer("revoke", peer.RevokeRequest, peer.RevokeReply, "Never obeys that handover, unless it already has"),
    _peer("compare-wal", peer.CompareWalRequest, ProbeReply, "Says whether the primary has the caller's last record"),
    _peer("confirm", peer.FailsafeRequest, ProbeReply, "Promises not to contend for the Lease"),
)
