"""Warnings: what will hurt later, although the member works now."""

from enum import StrEnum

from agent.wire.base import Model


class WarningCode(StrEnum):
    SETTINGS_DIFFER = "settings_differ"


class StatusWarning(Model):
    code: str
    """Stable, for programs. Later releases may add codes."""
    message: str
    """For people: what will go wrong, and what to do."""
