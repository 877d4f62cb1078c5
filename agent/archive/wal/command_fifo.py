"""How `archive_command` and `restore_command` reach the agent: a shell script and two FIFOs.

Rejected: a Python helper, which takes 0.4 s to start and which PostgreSQL's user may be unable to run.

The script opens the reply FIFO and writes one line to the request FIFO. The agent uses that reply FIFO for this request
only, and creates a new one under the same name, so that a script left over from a killed server cannot read another
script's answer. The agent holds the only writing end, so the script stops waiting if the agent dies.
"""

import asyncio
import logging
import os
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NoReturn

from agent.archive.wal.files import WAL_FILE_NAME
from agent.system.account import Account
from agent.system.files import write_if_changed
from agent.system.log import redact
from agent.system.waiting import TaskOwner, explain

log = logging.getLogger(__name__)

_SCRIPT = b"""\
# Arguments: the channel, the exit code for "could not ask", the WAL file's name and its path.
[ -p "$1.request" ] && [ -p "$1.reply" ] || exit "$2"
for try in 1 2 3; do
    # Opening a FIFO both ways never blocks.
    exec 4<>"$1.reply" 3<"$1.reply" 4>&- 5<>"$1.request"
    echo "$$.$try $3 ${4##*/}" >&5
    if read -r id code words <&3 && [ "$id" = "$$.$try" ]; then
        [ -z "$words" ] || printf '%s\\n' "$words" >&2
        exit "$code"
    fi
done
echo "pgpod did not answer about $3" >&2
exit "$2"
"""


class Answer(IntEnum):
    """The script's exit code."""

    DONE = 0
    NO = 1
    # To PostgreSQL, 1 to 125 from restore_command mean "no such file", and end a recovery as if it were complete.
    ABORT = 200


class CommandFifo:
    """The agent's end of the FIFOs.

    It serves one caller at a time: a new request means that the last caller is gone.
    """

    def __init__(self, directory: Path, name: str, account: Account, on_failure: Answer) -> None:
        self._script = directory / "ask-pgpod.sh"
        self._channel = directory / name
        self._account = account
        self._on_failure = on_failure
        self._requests = self._reply = -1

    @property
    def command(self) -> str:
        start = shlex.join(["exec", "/bin/sh", str(self._script), str(self._channel), str(self._on_failure.value)])
        return f"{start.replace('%', '%%')} %f '%p'"

    def open(self) -> None:
        """Creates the script and the FIFOs. Requests queue up until `serve` runs."""
        write_if_changed(self._script, _SCRIPT, self._account)
        self._requests = self._new_fifo("request")
        self._reply = self._new_fifo("reply")

    def close(self) -> None:
        for descriptor in (self._requests, self._reply):
            if descriptor >= 0:
                os.close(descriptor)
        self._requests = self._reply = -1

    def _new_fifo(self, kind: str) -> int:
        temporary = Path(f"{self._channel}.new")
        temporary.unlink(missing_ok=True)
        os.mkfifo(temporary, 0o600)
        self._account.own(temporary)
        descriptor = os.open(temporary, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        temporary.replace(f"{self._channel}.{kind}")
        return descriptor

    async def serve(self, handle: Callable[[str, str], Awaitable[Answer]]) -> NoReturn:
        """`handle` gets the WAL file's name, and the name that it has or shall have in pg_wal."""
        loop = asyncio.get_running_loop()
        readable, tasks = asyncio.Event(), TaskOwner()
        current: asyncio.Task[None] | None = None
        loop.add_reader(self._requests, readable.set)
        try:
            while True:
                await readable.wait()
                readable.clear()
                try:
                    line = os.read(self._requests, 1 << 16).decode(errors="replace").splitlines()[-1]
                except BlockingIOError:
                    continue
                if current:
                    current.cancel()
                reply, self._reply = self._reply, await self._next_reply_fifo()
                current = tasks.start(self._answer(line, reply, handle))
                current.add_done_callback(lambda _, reply=reply: os.close(reply))  # type: ignore[misc]
        finally:
            loop.remove_reader(self._requests)
            self.close()
            await tasks.close()

    async def _next_reply_fifo(self) -> int:
        while True:
            try:
                return self._new_fifo("reply")
            except OSError as error:
                log.warning("cannot make a FIFO beside %s: %s", self._channel, error.strerror)
                await asyncio.sleep(5)

    async def _answer(self, line: str, reply: int, handle: Callable[[str, str], Awaitable[Answer]]) -> None:
        request, name, local_name, *_ = *line.split(" "), "", ""
        answer, message = self._on_failure, f"{name!r} is not the name of a WAL file"
        if WAL_FILE_NAME.fullmatch(name) and local_name in (name, "RECOVERYXLOG", "RECOVERYHISTORY"):
            try:
                answer, message = await handle(name, local_name), ""
            except Exception as error:  # noqa: BLE001 - PostgreSQL must get an answer
                message = " ".join(redact(explain(error, log)).split())[:900]
        with suppress(OSError):
            os.write(reply, f"{request} {answer.value} {message}\n".encode(errors="replace"))
