"""Turns what PostgreSQL writes to its standard error into records of the agent's log.

Rejected: `jsonlog`, which PostgreSQL 14 lacks and which needs the logging collector and a file.
"""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from agent.postgres.log_words import UNKNOWN, english_label

# A client could put the separator into its user or database name, so those come last and cannot forge its address.
LINE_PREFIX = "\x1f%p\x1f%b\x1f%e\x1f%r\x1f%a\x1f%u\x1f%d\x1f"
_SESSION_FIELDS = ("client", "application", "user", "database")
# No field can run over its separator, so the time is linear whatever a client puts into its message.
_LINE = re.compile("\x1f([0-9]{1,10})\x1f([^\x1f]*)\x1f(\\w{5})\x1f" + "([^\x1f]*)\x1f" * 4 + "(.+?):  (.*)")
_NOT_GIVEN = {"", "00000", *UNKNOWN}
_DETAILS = ("DETAIL", "HINT", "QUERY", "CONTEXT", "LOCATION", "STATEMENT")
_LEVELS = {"WARNING": logging.WARNING, "ERROR": logging.ERROR, "FATAL": logging.ERROR, "PANIC": logging.ERROR}
# These are logged as information: a session that a shutdown ends, and a login before the server is ready.
_ROUTINE = ("57P01", "57P03")
_BAD_SETTING = ("22023", "42601", "42704", "F0000")
# Before its configuration is read, the postmaster writes with the built-in prefix.
_EARLY_LINE = re.compile(r"\d{4}-\S+ \S+ \S+ \[([0-9]{1,10})\] (\w+):  (.*)")


@dataclass
class ServerRecord:
    message: str
    severity: str = "LOG"
    fields: dict[str, str | int] = field(default_factory=dict)

    @property
    def level(self) -> int:
        if self.fields.get("sqlstate") in _ROUTINE:
            return logging.INFO
        return logging.DEBUG if self.severity.startswith("DEBUG") else _LEVELS.get(self.severity, logging.INFO)

    @property
    def is_about_settings(self) -> bool:
        """The postmaster reports an error in a configuration file at the level LOG, and then exits."""
        has_early_prefix = "severity" not in self.fields
        return self.backend == "postmaster" and (has_early_prefix or self.fields.get("sqlstate") in _BAD_SETTING)

    @property
    def may_repeat(self) -> bool:
        """A standby that waits for WAL says so up to ten times a second. A logical WAL sender that waits for a replica
        warns at every commit."""
        return self.backend == "startup" or (self.backend, self.severity) == ("walsender", "WARNING")

    @property
    def backend(self) -> str:
        return str(self.fields.get("backend", ""))


def parse_lines(lines: Iterable[str]) -> list[ServerRecord]:
    """PostgreSQL writes a record and its details at once, so they arrive in one batch."""
    records: list[ServerRecord] = []
    for line, continuation in _with_continuations(lines):
        if match := _LINE.fullmatch(line):
            pid, backend, sqlstate, *session, label, text = match.groups()
            severity = english_label(label, sqlstate)
            if severity in _DETAILS and records and records[-1].fields.get("pid") == int(pid):
                records[-1].fields[severity.lower()] = text + continuation
                continue
            named = {"backend": backend, "severity": severity, "sqlstate": sqlstate}
            named |= zip(_SESSION_FIELDS, session, strict=True)
            given = {key: value for key, value in named.items() if value not in _NOT_GIVEN}
            records.append(ServerRecord(text, severity, {"pid": int(pid), **given}))
        elif match := _EARLY_LINE.fullmatch(line):
            records.append(
                ServerRecord(match[3], english_label(match[2]), {"pid": int(match[1]), "backend": "postmaster"})
            )
        else:
            # The postmaster rejects contradictory settings with a bare line that begins with "postgres: ".
            records.append(ServerRecord(line, "FATAL" if line.startswith("postgres: ") else "LOG"))
        records[-1].message += continuation
    return records


def _with_continuations(lines: Iterable[str]) -> list[tuple[str, str]]:
    """Each line, with the text of the lines after it that begin with a tab."""
    groups: list[tuple[str, list[str]]] = []
    for line in lines:
        if line.startswith("\t") and groups:
            groups[-1][1].append(f"\n{line[1:]}")
        else:
            groups.append((line, []))
    return [(line, "".join(further)) for line, further in groups]
