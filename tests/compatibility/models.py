"""The working tree's model for each form that the release stored or sent, by its name in `schemas.json`."""

from agent.api.routes import ROUTES
from agent.archive.wal.standby_retention import StoredArchiveState
from agent.cluster.operations.runner import _History
from agent.cluster.peers.known import _StoredMembers
from agent.member.config.live_settings import _LastGood
from agent.member.maintenance import _AppliedPasswords
from agent.rules.intent import Intent
from agent.rules.lease import LeaseRecord
from agent.wire.archive import Backup
from agent.wire.errors import ErrorReply

MODELS = {
    "intent.json": Intent,
    "members.json": _StoredMembers,
    "operations.json": _History,
    "settings.json": _LastGood,
    "passwords.json": _AppliedPasswords,
    "archive.json": StoredArchiveState,
    "backup.json": Backup,
    "lease record": LeaseRecord,
    "refusal": ErrorReply,
    **{f"request of {route.path}": route.request for route in ROUTES},
    **{f"reply of {route.path}": route.replies[200] for route in ROUTES},
}
