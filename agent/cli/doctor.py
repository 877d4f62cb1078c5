"""`pgpod doctor`: names the first hop that fails on the way to a member, and the fix."""

import asyncio
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import click

from agent.cli.hops import Walk
from agent.cli.tables import print_json, printable
from agent.cli.target import Target
from agent.client import CallFailed, Client
from agent.control.proxy import may_be_in_mesh
from agent.settings.load import Source
from agent.settings.values import parse_timeout
from agent.wire.address import normal_address, split_address
from agent.wire.errors import ConfigError
from agent.wire.status import ClusterReply
from probes.diagnosis import Diagnosis, Verdict

_MARKS = {"ok": ("ok", "green"), "skipped": ("-", None), "failed": ("FAIL", "red")}


@click.command()
@click.argument("addresses", nargs=-1, metavar="[ADDRESS]...")
@click.option("--all", "to_all", is_flag=True, help="Also every member that these name.")
@click.option("--cluster", metavar="NAME", help="The cluster they should belong to; else PGPOD_CLUSTER, if set.")
@click.option("--timeout", type=parse_timeout, default="3s", metavar="DURATION", help="For each hop; 3s if left out.")
@click.option("--token-file", type=Path, metavar="FILE", help="Holds the token; else the settings give it.")
@click.option("--config", type=Path, metavar="FILE", help="The member's settings file.")
@click.option("--json", "as_json", is_flag=True, help="Print the hops as JSON.")
def doctor(
    addresses: Sequence[str],
    to_all: bool,
    cluster: str | None,
    timeout: float,
    token_file: Path | None,
    config: Path | None,
    as_json: bool,
) -> None:
    """Name the first hop that fails on the way to a member, and the fix.

    Walks name, TCP, TLS, the agent, the token and PostgreSQL's port. Run it where the failing caller runs.
    With no ADDRESS it checks the local member and all that it knows. Changes nothing; exits 1 if a hop fails.

    \b
    Example:
      pgpod doctor pgpod-1.pgpod
      pgpod doctor --all pgpod-rw
    """
    settings = Source(os.environ, config).load_each()
    if not cluster and "cluster" in settings.model_fields_set:
        cluster = settings.cluster
    try:
        targets = [Target.of(settings, address, token_file) for address in addresses or [""]]
    except ConfigError as error:
        raise ConfigError(str(error).replace("--address", "ADDRESS")) from None
    walks = asyncio.run(_examine(targets, to_all or not addresses, cluster, timeout))
    _mark_strangers(walks)
    if as_json:
        print_json([{"address": w.address, "ok": w.is_healthy, "hops": list(map(asdict, w.hops))} for w in walks])
    else:
        click.echo("\n\n".join(map(_describe, walks)))
    sys.exit(0 if all(walk.is_healthy for walk in walks) else 1)


async def _examine(targets: list[Target], to_all: bool, cluster: str | None, timeout: float) -> list[Walk]:
    walks: dict[str, Walk] = {}

    async def visit(target: Target, and_its_members: bool) -> None:
        if target.address in walks:
            return
        tokens = _tokens(target)
        client = Client(cluster, lambda: tokens, lambda: target.tls, may_be_in_mesh=may_be_in_mesh(target.settings))
        walk = walks[target.address] = Walk(target.address, client, target.tls, bool(tokens), timeout)
        try:
            await walk.go()
            members = await _members(walk) if and_its_members and walk.status else []
        finally:
            await client.close()
        await asyncio.gather(*(visit(replace(target, address=member), False) for member in members))

    await asyncio.gather(*(visit(target, to_all) for target in targets))
    return list(walks.values())


def _tokens(target: Target) -> list[str]:
    """The network can be checked without one; but a file that was named must be there."""
    try:
        return [target.token()]
    except ConfigError:
        if target.token_file or target.settings.token_file:
            raise
        return []


async def _members(walk: Walk) -> list[str]:
    """The member waits for its own silent peers first, so this gets more time than a hop."""
    try:
        reply = await walk.client.call("GET", walk.address, "/cluster", timeout=walk.timeout + 5)
        with suppress(ValueError):
            return [normal_address(member.address) for member in ClusterReply.model_validate(reply.body).members]
        diagnosis = Diagnosis(Verdict.WRONG_ANSWER, *split_address(walk.address), "GET /cluster")
    except CallFailed as failure:
        diagnosis = failure.diagnosis
    if walk.is_healthy:
        walk.fail("members", diagnosis)
    return []


def _mark_strangers(walks: list[Walk]) -> None:
    """Two clusters may share a name, but never a system ID."""
    known = [(walk, walk.status) for walk in walks if walk.status and walk.status.system_id]
    for walk, status in known[1:]:
        first = known[0][1]
        if status.system_id != first.system_id:
            detail = f"its system ID is {status.system_id}, and that of {first.name} is {first.system_id}"
            walk.fail("agent", Diagnosis(Verdict.OTHER_CLUSTER, *split_address(walk.address), detail))


def _describe(walk: Walk) -> str:
    lines = [click.style(walk.address, bold=True)]
    for hop in walk.hops:
        mark, colour = _MARKS[hop.state]
        lines.append(f"  {click.style(f'{mark:<4}', fg=colour)}  {hop.name:<8}  {printable(hop.detail)}")
        if hop.fix:
            lines.append(f"        {'fix':<8}  {printable(hop.fix)}")
    return "\n".join(lines)
