import asyncio

import pytest

from agent.postgres.reachability import answers
from tests.harness.ports import free_port


@pytest.mark.parametrize(
    ("reply", "expected"), [(b"S", True), (b"N", True), (b"E...", True), (b"", False), (b"HTTP/1.1 503", False)]
)
def test_only_a_reply_of_postgres_counts(reply, expected):
    async def serve(reader, writer):
        await reader.readexactly(8)
        writer.write(reply)
        writer.close()

    async def ask():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            return await answers(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", 30)

    assert asyncio.run(ask()) is expected


def test_a_closed_port_is_silence():
    assert not asyncio.run(answers(f"127.0.0.1:{free_port()}", 30))
