"""`pgpod wait-proxy`: runs any command once the pod's sidecar proxy is ready."""

import asyncio
import logging
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import click

from agent.control.proxy import quit_proxy, wait_for_proxy
from agent.settings.load import SettingsSource
from agent.settings.model import Settings
from agent.system.children import Children
from agent.wire.errors import ConfigError, OperationalError

log = logging.getLogger(__name__)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_FORWARDED_SIGNALS = (*_STOP_SIGNALS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# Only these are read. Other variables belong to the command, and are not validated here.
_OWN_VARIABLES = ("PGPOD_PROXY", "PGPOD_POD_ANNOTATIONS", "PGPOD_LOG_LEVEL")
# A shell's exit codes.
_CANNOT_RUN, _NOT_FOUND, _SIGNALLED = 126, 127, 128


@click.command("wait-proxy", context_settings={"allow_interspersed_args": False})
@click.option("--quit", "then_quit", is_flag=True, help="Stop the sidecar afterwards, on failure too.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def wait_proxy(then_quit: bool, command: Sequence[str]) -> None:
    """Wait for the sidecar, run COMMAND, and exit with its code.

    PGPOD_PROXY says which sidecar. Exits 69 if it is not ready within PGPOD_PROXY_TIMEOUT.

    \b
    Example, as a Job's command:
      pgpod wait-proxy --quit -- pgpod bootstrap
    """
    # The log goes to standard error, since standard output belongs to the command.
    logging.basicConfig(stream=sys.stderr, format="pgpod: %(message)s", force=True)
    sys.exit(asyncio.run(_wait_and_run(command, then_quit)))


def _load(*more_variables: str) -> Settings:
    environ = {name: value for name, value in os.environ.items() if name.startswith(_OWN_VARIABLES + more_variables)}
    return SettingsSource(environ | {"PGPOD_NAME": "any"}).load_each()


async def _wait_and_run(command: Sequence[str], then_quit: bool) -> int:
    try:
        settings = _load("PGPOD_CONFIG")
    except ConfigError:
        # A broken file must not keep the Job from ending.
        if then_quit:
            await quit_proxy(_load())
        raise
    logging.getLogger("agent").setLevel(settings.log_level.upper())
    was_ready = False
    try:
        if stopped_by := await _wait_unless_stopped(settings):
            return _SIGNALLED + stopped_by
        was_ready = True
        if not command:
            return 0
        return await _run(command) if then_quit else _exec(command)
    finally:
        if then_quit:
            await (quit_proxy(settings) if was_ready else quit_proxy(settings, patience=0))


async def _wait_unless_stopped(settings: Settings) -> int | None:
    """The signal that ended the wait, if one did."""
    waiting = asyncio.create_task(wait_for_proxy(settings, partial(log.info, "%s")))
    received: list[int] = []

    def on_signal(number: int) -> None:
        received.append(number)
        waiting.cancel()

    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    with suppress(asyncio.CancelledError):
        await waiting
    return received[0] if received else None


async def _run(command: Sequence[str]) -> int:
    try:
        child = Children().spawn(command, stdin=None, cwd=None, own_session=False)
    except OperationalError as error:
        return _report_unstarted(command, str(error))
    for number in _FORWARDED_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, child.signal, number)
    code = await child.wait()
    return code if code >= 0 else _SIGNALLED - code


def _exec(command: Sequence[str]) -> int:
    """Replaces this process with the command, so that Python does not stay in memory."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except (OSError, ValueError) as error:
        return _report_unstarted(command, f"cannot run {command[0]}: {getattr(error, 'strerror', error)}")


def _report_unstarted(command: Sequence[str], message: str) -> int:
    log.error("%s; check the command after --", message)
    return _CANNOT_RUN if shutil.which(command[0], os.F_OK) else _NOT_FOUND
