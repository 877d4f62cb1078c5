"""The syntax of PostgreSQL's own files, so that no user's text can become anything but a value."""

import ipaddress
import re
from collections.abc import Collection, Mapping

_ASSIGNMENT = re.compile(r"\s*([A-Za-z_][\w.]*)\s*=?\s*(.*)")
_ESCAPES = {code: f"\\{code:03o}" for code in range(0x20)} | {ord("\\"): "\\\\", ord("'"): "''"}


def quote_value(value: str) -> str:
    return f"'{value.translate(_ESCAPES)}'"


def assignments(parameters: Mapping[str, str]) -> str:
    return "".join(f"{name} = {quote_value(value)}\n" for name, value in parameters.items())


def comment_out(text: str, names: Collection[str]) -> str:
    def mend(line: str) -> str:
        match = _ASSIGNMENT.match(line)
        return f"# set by pgpod instead: {line}" if match and match[1].lower() in names else line

    return "\n".join(map(mend, text.split("\n")))


def read_numbers(text: str, names: Collection[str]) -> dict[str, int]:
    found = {}
    for line in text.split("\n"):
        match = _ASSIGNMENT.match(line)
        if match and match[1].lower() in names and (number := re.match(r"'?([0-9]{1,19})(?![0-9])", match[2])):
            found[match[1].lower()] = int(number[1])
    return found


def quote_name(name: str) -> str:
    """For pg_hba.conf and `synchronous_standby_names`."""
    return '"' + name.replace('"', '""') + '"'


def password_line(user: str, password: str) -> str:
    return "*:*:*:" + ":".join(re.sub(r"[\\:]", r"\\\g<0>", word) for word in (user, password)) + "\n"


def trusts_loopback(hba_line: str) -> bool:
    """Behind a sidecar every caller comes from loopback, so such a line would let everyone in."""
    words = hba_line.partition("#")[0].split()
    if len(words) < 5 or not words[0].startswith("host") or "trust" not in words[4:6]:
        return False
    try:
        return ipaddress.ip_address(words[3].partition("/")[0]).is_loopback
    except ValueError:
        return words[3] in ("localhost", "samehost")
