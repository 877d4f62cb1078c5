"""One log stream, on standard output, with no secret in it.

Use the standard `logging` module. Fields go in `extra={"fields": {...}}`.
"""

import logging
import os
import queue
import re
import select
import threading
import time
from typing import Any

import orjson

from agent.wire.base import rfc3339

BACKLOG_LINES = 10_000
BACKLOG_BYTES = 16 << 20
LONGEST_TEXT = 128 << 10
_FLUSH_SECONDS = 2
_VALUES_KEPT_PER_SOURCE = 4
# No two parts can match the same character, so the time is linear.
_PASSWORD_IN_SQL = re.compile(r"(?is)(\bpassword\s*(?:=\s*)?E?)'[^'\\]*(?:(?:''|\\.)[^'\\]*)*'?")
# Blanking a secret that is also an everyday word would garble the log, and so give the secret away.
_EVERYDAY_WORDS = frozenset({"postgres", "password", "pgpod", "replica", "replication", "primary", "token"})
_secrets_lock = threading.Lock()
_secrets_by_source: dict[str, list[str]] = {}
_secrets: list[str] = []


def keep_out_of_logs(secret: str, source: str | None = None) -> None:
    """Registers a secret to be blanked. Pass `source` if it is rotated, so that only its last few values are kept."""
    global _secrets
    if len(secret) < 4 or secret in _EVERYDAY_WORDS:
        return
    with _secrets_lock:
        values = _secrets_by_source.setdefault(source or secret, [])
        if values[-1:] != [secret]:
            values[:] = [*(value for value in values if value != secret), secret][-_VALUES_KEPT_PER_SOURCE:]
            _secrets = sorted({value for kept in _secrets_by_source.values() for value in kept}, key=len, reverse=True)


def redact(text: str) -> str:
    """Blanks secrets, and cuts the text at `LONGEST_TEXT` characters."""
    end = _where_to_cut(text)
    kept = text[:end]
    for secret in _secrets:
        kept = kept.replace(secret, "***")
    kept = _PASSWORD_IN_SQL.sub(r"\1'***'", kept)
    return kept if end == len(text) else f"{kept} [the rest is cut]"


def _where_to_cut(text: str) -> int:
    """Never cuts inside a secret, whose first part would then not be recognized and blanked."""
    if len(text) <= LONGEST_TEXT:
        return len(text)
    starts = (
        text.find(secret, max(0, LONGEST_TEXT - len(secret) + 1), LONGEST_TEXT + len(secret)) for secret in _secrets
    )
    return min((start for start in starts if start >= 0), default=LONGEST_TEXT)


class _Stream(logging.Handler):
    """Writes from a thread, so that a log reader that stalls cannot stall the agent."""

    def __init__(self, as_json: bool, descriptor: int = 1) -> None:
        super().__init__()
        self._as_json = as_json
        self._descriptor = descriptor
        self._lines: queue.Queue[bytes] = queue.Queue()
        # With two counters, the writer thread and the logging callers never change the same one.
        self._bytes_queued = self._bytes_written = 0
        self._dropped = 0
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        if self._dropped:
            fields["droppedLines"] = self._dropped
        entry = {
            "time": rfc3339(record.created),
            "level": "error" if record.levelno > logging.ERROR else record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **fields,
        }
        entry = {key: _clean(value) for key, value in entry.items()}
        line = (orjson.dumps(entry) if self._as_json else _as_text(entry)) + b"\n"
        backlog_bytes = self._bytes_queued - self._bytes_written
        if self._lines.qsize() >= BACKLOG_LINES or backlog_bytes + len(line) > BACKLOG_BYTES:
            self._dropped += 1
        else:
            self._bytes_queued += len(line)
            self._lines.put(line)
            self._dropped = 0

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            unwritten = memoryview(line)
            while unwritten:
                try:
                    unwritten = unwritten[os.write(self._descriptor, unwritten) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
                except OSError:
                    break
            self._bytes_written += len(line)
            self._lines.task_done()

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.002)


def _clean(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float):
        return value
    return redact(str(value)).encode(errors="replace").decode()


def _as_text(entry: dict[str, Any]) -> bytes:
    moment, level, logger, message = (entry.pop(key) for key in ("time", "level", "logger", "message"))
    details = "".join(f" {key}={value}" for key, value in entry.items() if key not in ("pid", "backend"))
    line = f"{moment[11:23]} {level:<7} {logger.partition('.')[0]:<8} {message}{details}"
    # A client's text must not be able to pose as another line, or steer the terminal.
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", line).replace("\n", "\n    ").encode()


def is_logging() -> bool:
    return any(isinstance(handler, _Stream) for handler in logging.root.handlers)


def start_logging(log_format: str | None, level: str) -> None:
    as_json = log_format == "json" or (log_format is None and not os.isatty(1))
    logging.basicConfig(handlers=[_Stream(as_json)], level=level.upper(), force=True)
    logging.captureWarnings(True)
    for chatty in ("asyncio", "psycopg"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
