"""Reads `backup_retention`, where a missing or misread unit would delete backups."""

import re

from agent.settings.values import parse_timeout

_SHORTEST_IN_ANY_UNIT = 3600


class _Slip(float):
    """Under an hour and not written in seconds: `30` was probably meant as days, and `6m` as months."""


def parse_retention(text: str) -> float:
    seconds = parse_timeout(text)
    is_meant = seconds >= _SHORTEST_IN_ANY_UNIT or re.search(r"[0-9] ?s", text)
    return seconds if is_meant else _Slip(seconds)


def is_slip(retention: float) -> bool:
    return isinstance(retention, _Slip)
