"""The working tree's model for each form that the release stored or sent, by its name in `schemas.json`."""

from agent.api.routes import ROUTES
from agent.archive.wal.standby_retention import StoredArchiveState
from agent.cluster.known import _Stored
from agent.cluster.operations import _History
from agent.control.lease import LeaseRecord
from agent.member.live_settings import _Good
from agent.member.upkeep import _Seen
from agent.rules.intent import Intent
from agent.wire.archive import Backup
from agent.wire.errors import ErrorReply

MODELS = {
    "intent.json": Intent,
    "members.json": _Stored,
    "operations.json": _History,
    "settings.json": _Good,
    "passwords.json": _Seen,
    "archive.json": StoredArchiveState,
    "backup.json": Backup,
    "lease record": LeaseRecord,
    "refusal": ErrorReply,
    **{f"request of {route.path}": route.request for route in ROUTES},
    **{f"reply of {route.path}": route.replies[200] for route in ROUTES},
}
