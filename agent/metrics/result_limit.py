"""Has PostgreSQL itself stop a query whose result is too large, since libpq takes in a row of any size."""

import re

from agent.postgres.session import SqlError

MOST_BYTES = 4 << 20
BYTES_COLUMN = "pgpod_bytes"
_MARKER = "pgpod: the result is too large"
_INVALID_TEXT = "22P02"
_TERMINATOR = re.compile(r";\s*(?:--.*)?\Z")


def limited(statement: str, most_bytes: int) -> str:
    """Wraps a query so that it fails once its rows exceed `most_bytes`.

    Each row gets the running total in `BYTES_COLUMN`. Plain SQL cannot raise an error, so an invalid cast does that.
    """
    return f"""WITH pgpod_row AS MATERIALIZED ({_without_terminator(statement)}
    ) SELECT * FROM (
        SELECT *, sum(octet_length(pgpod_row::text)) OVER (ROWS UNBOUNDED PRECEDING) AS {BYTES_COLUMN} FROM pgpod_row
    ) AS sized
    WHERE CASE WHEN {BYTES_COLUMN} <= {most_bytes} THEN true ELSE ('{_MARKER} ' || {BYTES_COLUMN})::boolean END"""


def is_too_large(error: SqlError) -> bool:
    return error.sqlstate == _INVALID_TEXT and _MARKER in str(error)


def _without_terminator(statement: str) -> str:
    """Removes the final semicolon and comments.

    If that cuts into a string literal, PostgreSQL reports a syntax error.
    """
    lines = statement.split("\n")
    while len(lines) > 1 and lines[-1].strip()[:2] in ("", "--"):
        lines.pop()
    return "\n".join([*lines[:-1], _TERMINATOR.sub("", lines[-1])])
