"""Looks up host names, with no cache.

Rejected: the event loop's `getaddrinfo`. A silent name server holds each lookup for ten seconds or more, and none can
be cancelled. They queue in a small pool, where they starve the lookups of other names and then delay the exit.
"""

import asyncio
import ipaddress
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress

_pending_lookups: dict[str, Future[list[str]]] = {}


async def look_up(host: str) -> list[str]:
    """Returns the host's IP addresses.

    The caller sets the time limit. Concurrent lookups of a name share a daemon thread.
    """
    with suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    lookup = _pending_lookups.get(host)
    if not lookup:
        lookup = Future()
        # A running future cannot be cancelled, so a caller that gives up spoils nothing for the others.
        lookup.set_running_or_notify_cancel()
        _pending_lookups[host] = lookup
        threading.Thread(target=_resolve, args=(host, lookup), name="dns", daemon=True).start()
    return await asyncio.wrap_future(lookup)


def _resolve(host: str, lookup: Future[list[str]]) -> None:
    try:
        try:
            entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)
        finally:
            del _pending_lookups[host]
    except OSError as error:
        lookup.set_exception(error)
    except UnicodeError:
        lookup.set_exception(socket.gaierror(socket.EAI_NONAME, "not a host name"))
    else:
        lookup.set_result(list(dict.fromkeys(str(entry[4][0]) for entry in entries)))
