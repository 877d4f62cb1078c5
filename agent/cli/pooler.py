"""`pgpod pooler`: PgBouncer in front of a cluster."""

import os
from pathlib import Path

import click
import uvloop

from agent.pooler.main import run_pooler
from agent.pooler.reloading import LiveConfiguration
from agent.settings.load import SettingsSource
from agent.system.log import start_logging
from agent.wire.errors import OperationalError


@click.command()
@click.option(
    "--config", type=click.Path(path_type=Path), metavar="FILE", help="A YAML file of settings. Default: PGPOD_CONFIG."
)
def pooler(config: Path | None) -> None:
    """Run PgBouncer in front of the primary, and hold its clients through each planned change.

    \b
    Example:
      PGPOD_PEERS=pgpod PGPOD_POOLER_PASSWORD=secret pgpod pooler
    """
    live = LiveConfiguration(SettingsSource(dict(os.environ), config))
    start_logging(live.settings.log_format, live.settings.log_level)
    try:
        uvloop.run(run_pooler(live))
    except OSError as error:
        raise OperationalError(f"{error.filename or 'the system'}: {error.strerror}") from error
