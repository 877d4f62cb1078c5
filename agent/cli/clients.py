"""The commands that are clients of a member's API."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from agent.cli.health import cluster_problems, member_problem
from agent.cli.tables import cluster_view, console, print_json, print_operation, printable
from agent.cli.target import Target, connection_options
from agent.wire.errors import OperationalError
from agent.wire.operations import Operation, State
from agent.wire.status import ClusterReply, Status

_WATCH_SECONDS = 1


@click.command()
@connection_options
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option("--local", is_flag=True, help="This member alone: /pg/status in place of /cluster.")
@click.option("--member", metavar="NAME", help="That member alone.")
@click.option("--check", is_flag=True, help="Exit 1 unless there is one ready primary and every member is well.")
def status(target: Target, as_json: bool, watch: bool, local: bool, member: str | None, check: bool) -> None:
    """Show every member: role, phase, timeline, lag and archive.

    \b
    Example:
      pgpod status --address pgpod-rw --watch
      pgpod status --check
    """
    if check and watch:
        raise click.UsageError("--check ends with a verdict and --watch never ends; keep one")

    def read() -> Any:
        return target.get("/pg/status" if local or member is not None else "/cluster", member).body

    if watch:
        with suppress(KeyboardInterrupt):
            _watch_json(target, read) if as_json else _watch_table(read)
        return
    body = read()
    print_json(body) if as_json else console().print(_view(body))
    if check and (problems := _problems(body)):
        raise OperationalError(printable("; ".join(problems)))


def _problems(body: Any) -> list[str]:
    if "members" in body:
        return cluster_problems(ClusterReply.model_validate(body))
    return [problem] if (problem := member_problem(Status.model_validate(body))) else []


def _view(body: Any) -> RenderableType:
    if "members" in body:
        return cluster_view(ClusterReply.model_validate(body))
    member = Status.model_validate(body)
    return cluster_view(ClusterReply(primary=member.upstream or member.address, members=[member]))


def _watch_json(target: Target, read: Callable[[], Any]) -> None:
    while True:
        try:
            print_json(read(), compact=True)
        except OperationalError as error:
            print_json({"address": target.address, "error": str(error)}, compact=True)
        time.sleep(_WATCH_SECONDS)


def _watch_table(read: Callable[[], Any]) -> None:
    def views() -> Iterator[RenderableType]:
        while True:
            try:
                yield _view(read())
            except OperationalError as error:
                yield Text(printable(error), style="red")
            time.sleep(_WATCH_SECONDS)

    output = console()
    if output.is_terminal:
        with Live(console=output, auto_refresh=False) as live:
            for view in views():
                live.update(view, refresh=True)
    shown = None
    for view in views():
        with output.capture() as captured:
            output.print(view)
        if captured.get() != shown:
            shown = captured.get()
            click.echo(f"{time.strftime('%H:%M:%S')}\n{shown}")


@contextmanager
def _progress(target: Target) -> Iterator[Callable[[Operation, str], None]]:
    """Shows progress on standard error: a spinner on a terminal, otherwise a line at each change."""
    errors = Console(stderr=True)
    spinner = errors.status("")
    shown = ""

    def show(operation: Operation, member: str) -> None:
        nonlocal shown
        text = f"{operation.kind}: {operation.steps[-1].name if operation.steps else 'running'}"
        with suppress(OperationalError):
            if (progress := target.get("/pg/status", member).body.get("progress")) is not None:
                text += f", {progress if errors.is_terminal else progress // 0.1 / 10:.0%}"
        if errors.is_terminal:
            spinner.update(Text(printable(text)))
            spinner.start()
        elif text != shown:
            click.echo(printable(text), err=True)
        shown = text

    try:
        yield show
    except KeyboardInterrupt:
        raise OperationalError(
            "stopped waiting; the operation goes on, and /operations of its member shows it"
        ) from None
    finally:
        spinner.stop()


def operation_command(
    path: str | Callable[[dict[str, Any]], str], *, on_primary: bool = False
) -> Callable[[Callable[..., dict[str, Any] | None]], click.Command]:
    """Makes a command of a function that turns its own options into the request's body. The path may depend on that."""

    def decorate(make_body: Callable[..., dict[str, Any] | None]) -> click.Command:
        @click.command()
        @connection_options
        @click.option("--member", metavar="NAME", help="The member to act on; the call is passed on to it.")
        @click.option("--timeline", type=click.IntRange(0), metavar="N", help="Refuse unless it is on this timeline.")
        @functools.wraps(make_body)
        def command(target: Target, as_json: bool, member: str | None, timeline: int | None, **own: Any) -> None:
            body = {"member": member, "expectedTimeLineID": timeline, **(make_body(**own) or {})}
            if on_primary or member is not None:
                body["forward"] = True
            _perform(
                target,
                path(body) if callable(path) else path,
                {key: value for key, value in body.items() if value is not None},
                as_json,
            )

        return command

    return decorate


def _perform(target: Target, path: str, body: dict[str, Any], as_json: bool) -> None:
    with _progress(target) as show:
        reply = target.operate(path, body, show)
    if as_json:
        print_json(reply.body)
    reply.check()
    operation = Operation.model_validate(reply.body)
    if not as_json:
        print_operation(operation)
    if operation.state is State.FAILED:
        raise OperationalError(operation.error.message if operation.error else f"{operation.kind} failed")


def _one_of(argument: str | None, option: str | None, name: str) -> str | None:
    if argument and option and argument != option:
        raise click.UsageError(f"the {name} is given twice; keep one")
    return argument or option


@operation_command("/pg/promote")
@click.option("--force", is_flag=True, help="Go on beside a live or silent primary, and accept the loss.")
def promote(force: bool) -> dict[str, Any]:
    """Make a replica the primary, when the old one is gone or demoted.

    It first fetches any WAL that another member has beyond it. For a planned change, use switchover.
    On the leader of a standby cluster, it makes that cluster writable.

    \b
    Example:
      pgpod promote --member pgpod-1
    """
    return {"force": force}


@operation_command(lambda body: "/pg/demote" if "primary" in body else "/cluster/demote")
@click.argument("primary", required=False)
@click.option("--primary", "named", metavar="HOST[:PORT]", help="The same as the argument.")
@click.option("--cluster", is_flag=True, help="Make the whole cluster a standby of PGPOD_STANDBY_OF.")
@click.option("--force", is_flag=True, help="With --cluster: even if that discards what the cluster wrote.")
def demote(primary: str | None, named: str | None, cluster: bool, force: bool) -> dict[str, Any]:
    """Stop writes and follow PRIMARY, which may be promoted afterwards.

    On a replica it changes whom that follows.

    \b
    Examples:
      pgpod demote --address pgpod-0.pgpod pgpod-1.pgpod
      pgpod demote --cluster --address pgpod-rw
    """
    if cluster:
        if primary or named:
            raise click.UsageError("--cluster follows PGPOD_STANDBY_OF; name no primary")
        return {"force": force}
    if force:
        raise click.UsageError("--force is for the whole cluster; add --cluster")
    if not (address := _one_of(primary, named, "primary")):
        raise click.UsageError("name the member to follow, such as: pgpod demote pgpod-1.pgpod")
    return {"primary": address}


@operation_command("/cluster/switchover")
@click.argument("candidate", required=False)
@click.option("--candidate", "named", metavar="MEMBER", help="The same as the argument.")
def switchover(candidate: str | None, named: str | None) -> dict[str, Any]:
    """Hand the primary's role to a replica, losing no commit.

    Any member takes the call. CANDIDATE is a name or an address; left out, the best replica is picked.

    \b
    Example:
      pgpod switchover --address pgpod-rw pgpod-2
    """
    return {"candidate": _one_of(candidate, named, "candidate")}


@operation_command("/pg/fence")
def fence() -> None:
    """Stop PostgreSQL and keep it down, across restarts too.

    \b
    Example:
      pgpod fence --address pgpod-2.pgpod
    """


@operation_command("/pg/unfence")
def unfence() -> None:
    """Let a fenced member's PostgreSQL run again.

    \b
    Example:
      pgpod unfence --address pgpod-2.pgpod
    """


@operation_command(lambda body: "/cluster/restart" if "pendingOnly" in body else "/pg/restart")
@click.option("--all", "everywhere", is_flag=True, help="On every member, in the order that the change needs.")
@click.option("--pending", is_flag=True, help="With --all: only where settings wait for it.")
def restart(everywhere: bool, pending: bool) -> dict[str, Any]:
    """Restart PostgreSQL, so that settings that wait for it take effect.

    \b
    Examples:
      pgpod restart --member pgpod-2
      pgpod restart --all --pending
    """
    if pending and not everywhere:
        raise click.UsageError("--pending is for the whole cluster; add --all")
    if everywhere and click.get_current_context().params["member"] is not None:
        raise click.UsageError("--all restarts every member, and --member one; keep one of the two")
    return {"pendingOnly": pending} if everywhere else {}


@operation_command("/pg/reload")
def reload() -> None:
    """Read the settings again now; say what was applied and what waits for a restart.

    \b
    Example:
      pgpod reload --address pgpod-0.pgpod
    """


@operation_command("/pg/reinit")
@click.option("--discard", is_flag=True, help="Delete the data, and earlier copies, instead of setting it aside.")
def reinit(discard: bool) -> dict[str, Any]:
    """Set a replica's data aside and clone it again.

    \b
    Example:
      pgpod reinit --address pgpod-rw --member pgpod-2
    """
    return {"discard": discard}


@operation_command("/pg/backup", on_primary=True)
def backup() -> None:
    """Take a base backup into the archive now.

    \b
    Example:
      pgpod backup --address pgpod-rw
    """
