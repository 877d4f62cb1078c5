"""When a certificate expires. Rejected: the cryptography package, 9 MiB for one date."""

import base64
import re
from datetime import UTC, datetime
from pathlib import Path

from agent.settings.small_files import read_limited
from agent.wire.errors import ConfigError

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]+)-----END CERTIFICATE-----")
_VERSION, _UTC_TIME = 0xA0, 0x17
_MOST_ELEMENTS = 8


def expiry_times(path: Path) -> list[float]:
    """Of each certificate in a PEM file, in epoch seconds. Empty for a file that is unreadable or half-written."""
    try:
        return [_not_after(base64.b64decode(text)) for text in _PEM.findall(read_limited(path))]
    except (ConfigError, ValueError, IndexError):
        return []


def _not_after(der: bytes) -> float:
    """RFC 5280: the signed part holds an optional version, the serial, the algorithm, the issuer, the validity."""
    certificate = _elements(der)[0][1]
    signed = _elements(certificate)[0][1]
    validity = [content for tag, content in _elements(signed) if tag != _VERSION][3]
    tag, digits = _elements(validity)[1]
    century = "" if tag != _UTC_TIME else "20" if digits < b"50" else "19"
    return datetime.strptime(century + digits.decode(), "%Y%m%d%H%M%SZ").replace(tzinfo=UTC).timestamp()


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tag and content of the first elements at one level."""
    elements: list[tuple[int, bytes]] = []
    while der and len(elements) < _MOST_ELEMENTS:
        tag, length, start = der[0], der[1], 2
        if length & 0x80:
            start += length & 0x7F
            length = int.from_bytes(der[2:start])
        elements.append((tag, der[start : start + length]))
        der = der[start + length :]
    return elements
