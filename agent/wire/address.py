"""`host[:port]`, in the one spelling that lets addresses be compared as text."""

import ipaddress
import re
from functools import lru_cache

API_PORT = 8000
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,252})")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:\[\]]*))(?::(?P<port>[0-9]{1,5}))?")


def split_address(text: str, default_port: int = API_PORT, *, host_required: bool = True) -> tuple[str, int]:
    problem = "expected host or host:port, with no scheme or path, and brackets around an IPv6 address"
    match = _HOST_AND_PORT.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(problem)
    if match["v6"]:
        try:
            host = str(ipaddress.IPv6Address(match["v6"]))
        except ValueError:
            raise ValueError(problem) from None
    else:
        host = match["host"]
        if (host or host_required) and not _is_host_name(host):
            raise ValueError(problem)
    port = int(match["port"] or default_port)
    if not 0 < port < 65536:
        raise ValueError("the port must be between 1 and 65535")
    return host, port


def _is_host_name(host: str) -> bool:
    labels = host.removesuffix(".").split(".")
    return bool(_HOST_NAME.fullmatch(host)) and all(0 < len(label) < 64 for label in labels)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def normal_address(text: str, default_port: int = API_PORT) -> str:
    return _normal_address(text.strip(), default_port)


# Every report that is built or read has several addresses, and they are always the same few.
@lru_cache(maxsize=256)
def _normal_address(text: str, default_port: int) -> str:
    return join_address(*split_address(text, default_port))


def is_named(address: str) -> bool:
    """Whether its host is a name, and not an IP address."""
    return _is_named(address.strip())


@lru_cache(maxsize=256)
def _is_named(address: str) -> bool:
    try:
        ipaddress.ip_address(split_address(address)[0])
    except ValueError:
        return True
    return False
