"""What the code that runs PostgreSQL's programs needs to know."""

from dataclasses import dataclass

from agent.host.config import LocalConfig
from agent.postgres.layout import Layout
from agent.postgres.programs import Programs
from agent.settings.model import Settings
from agent.settings.secrets import Secrets
from agent.system.children import Children


@dataclass(frozen=True)
class Installation:
    settings: Settings
    secrets: Secrets
    layout: Layout
    programs: Programs
    children: Children
    config: LocalConfig
