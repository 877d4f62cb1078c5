"""The API's error codes, and the agent's exception classes."""

from enum import StrEnum

from agent.wire.base import Model


class Code(StrEnum):
    INVALID_REQUEST = "invalid_request"
    UNAUTHORIZED = "unauthorized"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    REQUEST_TIMEOUT = "request_timeout"
    TOO_LARGE = "too_large"
    PRIMARY_ALIVE = "primary_alive"
    PRIMARY_UNREACHABLE = "primary_unreachable"
    BUSY = "busy"
    WRONG_MEMBER = "wrong_member"
    WRONG_CLUSTER = "wrong_cluster"
    TIMELINE_CHANGED = "timeline_changed"
    FENCED = "fenced"
    NO_CANDIDATE = "no_candidate"
    NO_PRIMARY = "no_primary"
    NO_QUORUM = "no_quorum"
    NO_ARCHIVE = "no_archive"
    NOT_READY = "not_ready"
    IS_PRIMARY = "is_primary"
    BEHIND = "behind"
    INVALID_SETTINGS = "invalid_settings"
    MEMBER_ALIVE = "member_alive"
    KEY_REUSED = "key_reused"
    UNKNOWN_MEMBER = "unknown_member"
    MEMBER_UNREACHABLE = "member_unreachable"
    OUTCOME_UNKNOWN = "outcome_unknown"
    FAILED = "failed"
    INTERRUPTED = "interrupted"

    @property
    def http_status(self) -> int:
        return _HTTP_STATUS.get(self, 409)


_HTTP_STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.UNAUTHORIZED: 401,
    Code.NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.REQUEST_TIMEOUT: 408,
    Code.TOO_LARGE: 413,
    Code.OUTCOME_UNKNOWN: 500,
    Code.FAILED: 500,
    Code.INTERRUPTED: 500,
}


class Problem(Model):
    code: str
    """Stable, for programs. Later releases may add codes."""
    message: str
    """For people: what is wrong and what to do."""


class ErrorReply(Model):
    error: Problem


class OperationalError(Exception):
    """An expected failure of a disk, a peer or PostgreSQL. Its message is for people, and a retry often helps."""

    exit_code = 1


class Refusal(OperationalError):
    """A request that is invalid or unsafe, and was not carried out."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class ConfigError(Exception):
    """An invalid configuration. Its message is one line that names the setting, the value and the fix."""

    exit_code = 2


# The first release's names, which programs written against it import.
Trouble = OperationalError
BadSettings = ConfigError
