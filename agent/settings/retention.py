"""Reads `backup_retention`, where a missing or misread unit would delete backups."""

import re

from agent.settings.values import parse_timeout

_SHORTEST_IN_ANY_UNIT = 3600


class _SuspiciouslyShort(float):
    """A retention under an hour that was not written in seconds: `30` probably meant days, and `6m` months."""


def parse_retention(text: str) -> float:
    seconds = parse_timeout(text)
    is_meant = seconds >= _SHORTEST_IN_ANY_UNIT or re.search(r"[0-9] ?s", text)
    return seconds if is_meant else _SuspiciouslyShort(seconds)


def is_suspiciously_short(retention: float) -> bool:
    return isinstance(retention, _SuspiciouslyShort)
