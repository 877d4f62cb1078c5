"""Reads a child's output line by line, in bounded memory and without holding the event loop."""

import asyncio
import os
from collections import deque
from collections.abc import Callable

LONGEST_LINE = 1 << 20
LINES_AT_ONCE = 100
_READ_BYTES = 1 << 16
_LARGEST_PIPE = 1 << 20


class LineSplitter:
    """Drops empty lines, and the part of a line beyond `longest` bytes, so that it cannot pose as a line itself."""

    def __init__(self, longest: int = LONGEST_LINE) -> None:
        self._longest = longest
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> list[str]:
        first, *others = chunk.split(b"\n")
        self._unfinished += first[: self._longest - len(self._unfinished)]
        if not others:
            return []
        lines = [bytes(self._unfinished), *others[:-1]]
        self._unfinished = bytearray(others[-1][: self._longest])
        return [line[: self._longest].decode(errors="replace") for line in lines if line]


class LineReader:
    """A pipe whose lines go to a callback, one batch at each turn of the event loop.

    The pipe is not read while lines wait, so a child that writes faster than they are handled is slowed down.
    """

    def __init__(self, on_lines: Callable[[list[str]], None]) -> None:
        self._on_lines = on_lines
        self._splitter = LineSplitter()
        self._waiting: deque[str] = deque()
        self._loop = asyncio.get_running_loop()
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        self._loop.add_reader(self._read_end, self._on_readable)

    def _on_readable(self) -> None:
        if not self._waiting:
            self._read(_READ_BYTES)
            self._deliver_in_turns()

    def _read(self, most: int) -> None:
        try:
            chunk = os.read(self._read_end, most)
        except BlockingIOError:
            return
        self._waiting.extend(self._splitter.feed(chunk))

    def _deliver_in_turns(self) -> None:
        try:
            self._deliver_batch()
        finally:
            if self._waiting:
                self._loop.call_soon(self._deliver_in_turns)

    def _deliver_batch(self) -> None:
        batch: list[str] = []
        # PostgreSQL indents the further lines of a message with a tab, and they belong in the same batch.
        while self._waiting and (len(batch) < LINES_AT_ONCE or self._waiting[0].startswith("\t")):
            batch.append(self._waiting.popleft())
        if batch:
            self._on_lines(batch)

    def drain(self) -> None:
        """Delivers what was written so far. One read empties a pipe, though an orphan may go on writing to it."""
        self._read(_LARGEST_PIPE)
        while self._waiting:
            self._deliver_batch()

    def close(self) -> None:
        self.drain()
        self._waiting.extend(self._splitter.feed(b"\n"))
        self._deliver_batch()
        self._loop.remove_reader(self._read_end)
        os.close(self._read_end)
        os.close(self.write_end)
