"""Spawns and reaps every child process of the agent.

Rejected: asyncio's subprocesses beside a catch-all `waitpid(-1)`. The two steal each other's exit codes,
and a failed child then reads as a success. So nothing else in a running agent may start a process.
"""

import asyncio
import ctypes
import os
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from agent.system.account import Account
from agent.system.line_reader import LineReader as LineReader
from agent.wire.errors import OperationalError

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None, use_errno=True).prctl
_LINES_KEPT = 40

Argv = Sequence[str | Path]


class Child:
    def __init__(self, process: "subprocess.Popen[bytes]", on_change: Callable[[], None]) -> None:
        self._process = process
        self._ended = asyncio.Event()
        self._on_change = on_change
        self.pid = process.pid
        self.code: int | None = None
        """The exit code, or minus the signal's number. None while the child runs."""
        self.is_frozen = False

    def signal(self, number: int) -> None:
        if self.code is None:
            os.kill(self.pid, number)

    def kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    async def wait(self) -> int:
        await self._ended.wait()
        assert self.code is not None
        return self.code

    def _record(self, wait_status: int) -> None:
        self.is_frozen = os.WIFSTOPPED(wait_status)
        if os.WIFEXITED(wait_status) or os.WIFSIGNALED(wait_status):
            # Setting `returncode` keeps Popen from calling waitpid itself.
            self.code = self._process.returncode = os.waitstatus_to_exitcode(wait_status)
            self._ended.set()
        self._on_change()


@dataclass(frozen=True)
class Finished:
    program: str
    code: int
    output: str
    """The last lines of its output and errors together."""

    def check(self) -> "Finished":
        if self.code:
            raise OperationalError(f"{self.program} {describe_exit(self.code)}: {' '.join(self.output.split())[-600:]}")
        return self


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with {code}"


class Children:
    """Create only one, on the running event loop of the main thread."""

    def __init__(self, account: Account | None = None, environ: Mapping[str, str] | None = None) -> None:
        self._account = account
        self._environ = dict(os.environ if environ is None else environ)
        self._running: dict[int, Child] = {}
        self.data_lock: int | None = None
        """A lock that children which touch the data inherit, so that the next agent also waits for them to exit."""
        loop = asyncio.get_running_loop()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

        def on_sigchld(*_: object) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._reap)

        # uvloop refuses add_signal_handler(SIGCHLD).
        signal.signal(signal.SIGCHLD, on_sigchld)
        self._reap()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                if child := self._running.get(found[0]):
                    child._record(found[1])
                    if child.code is not None:
                        del self._running[child.pid]

    def spawn(
        self,
        argv: Argv,
        *,
        env: Mapping[str, str | None] | None = None,
        stdin: int | None = subprocess.DEVNULL,
        stdout: int | None = None,
        stderr: int | None = None,
        cwd: Path | None = Path("/"),
        death_signal: int = signal.SIGKILL,
        touches_data: bool = False,
        own_session: bool = True,
        held_signals: Collection[int] = (),
        on_change: Callable[[], None] = lambda: None,
    ) -> Child:
        """Starts a child as PostgreSQL's account. It gets `death_signal` when the agent dies; 0 for none.

        `held_signals` wait until the child unblocks them, and so cannot kill it before it has its handlers.
        A None in `env` unsets that variable.
        """
        parent = os.getpid()

        def die_with_parent() -> None:
            _prctl(_PR_SET_PDEATHSIG, int(death_signal), 0, 0, 0)
            if os.getppid() != parent:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, held_signals)

        account = self._account if self._account and self._account.is_other_user else None
        try:
            process = subprocess.Popen(
                argv,
                env={name: value for name, value in {**self._environ, **(env or {})}.items() if value is not None},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                user=account.uid if account else None,
                group=account.gid if account else None,
                extra_groups=account.groups if account else None,
                pass_fds=[self.data_lock] if touches_data and self.data_lock is not None else [],
                # Ctrl-C on a terminal must reach the agent alone, which then stops things in order.
                start_new_session=own_session,
                preexec_fn=die_with_parent,
            )
        except OSError as error:
            raise OperationalError(f"cannot run {argv[0]}: {error.strerror}") from error
        child = self._running[process.pid] = Child(process, on_change)
        return child

    async def run(
        self,
        argv: Argv,
        *,
        timeout: float | None,
        silence: float | None = None,
        env: Mapping[str, str | None] | None = None,
        stdin: int = subprocess.DEVNULL,
        stdout: int | None = None,
        cwd: Path = Path("/"),
        touches_data: bool = False,
        on_line: Callable[[str], None] = lambda _: None,
    ) -> Finished:
        """Runs a child until it exits.

        Its process group is killed on cancellation, at `timeout`, or after `silence` seconds without output.
        """
        program = Path(argv[0]).name
        tail: deque[str] = deque(maxlen=_LINES_KEPT)
        loop = asyncio.get_running_loop()
        started = last_output_at = loop.time()

        def on_lines(lines: list[str]) -> None:
            nonlocal last_output_at
            last_output_at = loop.time()
            for line in lines:
                tail.append(line[:2000])
                on_line(line)

        with ExitStack() as stack:
            reader = LineReader(on_lines)
            stack.callback(reader.close)
            child = self.spawn(
                argv,
                env=env,
                stdin=stdin,
                stdout=reader.write_end if stdout is None else stdout,
                stderr=reader.write_end,
                cwd=cwd,
                touches_data=touches_data,
            )
            try:
                while child.code is None:
                    limits = [
                        (since + most, most) for since, most in ((started, timeout), (last_output_at, silence)) if most
                    ]
                    deadline, allowed = min(limits, default=(None, 0.0))
                    if deadline is not None and loop.time() >= deadline:
                        raise OperationalError(f"{program} was stopped at its time limit of {allowed:g}s")
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(deadline):
                            await child.wait()
            finally:
                if child.code is None:
                    child.kill_group()
                    await child.wait()
        assert child.code is not None
        return Finished(program, child.code, "\n".join(tail))
