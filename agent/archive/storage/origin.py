"""Tells a restored cluster from its source, although both have the same system ID.

A restore begins a timeline, and pgpod adds a comment with a random ID to that timeline's history file. PostgreSQL
copies the file's text into the history of every later timeline, and sends it to every clone and replica. So all
members of a cluster agree on its origin, whatever release they run and whatever became of their state directories.

Rejected: an ID in the state directory, which a member can lose; or in a table, which cannot be read while PostgreSQL
is down, and which a restore copies.
"""

import hashlib
import re
import secrets
from pathlib import Path

from agent.postgres.timelines import history_name
from agent.system.account import Account
from agent.system.files import write_atomically

INITDB = "initdb"
"""The origin of a cluster that is not known to have been restored."""
_COMMENT = "# pgpod: restored as "
# PostgreSQL writes one of these reasons, untranslated, when recovery stops at a target. A plain promotion has none.
_STOPPED_AT_TARGET = re.compile(r"(before|after) |at restore point |reached consistency")


def new_origin() -> str:
    return secrets.token_hex(8)


def origin_of(history_text: str, *, up_to_timeline: int | None = None) -> str:
    """Returns the ID of the last restore in this history, or of the last one up to the given ancestor timeline."""
    origin = INITDB
    for line in map(str.strip, history_text.split("\n")):
        words = line.split(maxsplit=2)
        if line.startswith(_COMMENT):
            origin = line.removeprefix(_COMMENT)
        elif words[:1] == [str(up_to_timeline)]:
            break
        elif len(words) == 3 and words[0].isdigit() and _STOPPED_AT_TARGET.match(words[2]):
            origin = hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
    return origin


def read_history_text(wal: Path, timeline: int) -> str | None:
    """None if the file is gone."""
    try:
        return (wal / history_name(timeline)).read_text(errors="replace") if timeline > 1 else ""
    except FileNotFoundError:
        return None


def read_origin(wal: Path, timeline: int) -> str | None:
    text = read_history_text(wal, timeline)
    return None if text is None else origin_of(text)


def record_origin(wal: Path, timeline: int, origin: str, account: Account) -> None:
    """Adds the origin to a history file. Call it only before that file is archived or sent to a replica."""
    path = wal / history_name(timeline)
    write_atomically(path, path.read_bytes() + f"{_COMMENT}{origin}\n".encode(), account)
