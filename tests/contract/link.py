"""A TCP connection's path, which can hold back what is sent in either direction and deliver it late."""

import asyncio
import socket
from contextlib import suppress

from agent.system.waiting import TaskOwner

# The header and size of the record with which TLS 1.3 announces a hangup.
_CLOSE_NOTIFY, _CLOSE_NOTIFY_BYTES = b"\x17\x03\x03\x00\x13", 24


class Link:
    def __init__(self, target_port, *, passes_on_hangup=True):
        self._target_port = target_port
        self._passes_on_hangup = passes_on_hangup
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self.passes_requests, self.passes_replies = asyncio.Event(), asyncio.Event()
        self.heal()
        self._tasks = TaskOwner()
        self._tasks.start(self._accept())

    def cut(self):
        self.passes_requests.clear()
        self.passes_replies.clear()

    def heal(self):
        self.passes_requests.set()
        self.passes_replies.set()

    async def close(self):
        await self._tasks.close()
        self._listener.close()

    async def _accept(self):
        while True:
            near, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            self._tasks.start(self._serve(near))

    async def _serve(self, near):
        with near, socket.socket() as far:
            far.setblocking(False)
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self.passes_requests.wait()
            await asyncio.get_running_loop().sock_connect(far, ("127.0.0.1", self._target_port))
            async with asyncio.TaskGroup() as both:
                both.create_task(_forward(near, far, self.passes_requests, self._passes_on_hangup))
                both.create_task(_forward(far, near, self.passes_replies, True))


async def _forward(source, sink, is_open, passes_on_hangup):
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while chunk := await loop.sock_recv(source, 1 << 18):
            if not passes_on_hangup and chunk[-_CLOSE_NOTIFY_BYTES:].startswith(_CLOSE_NOTIFY):
                chunk = chunk[:-_CLOSE_NOTIFY_BYTES]
            await is_open.wait()
            await loop.sock_sendall(sink, chunk)
    await is_open.wait()
    if passes_on_hangup:
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
