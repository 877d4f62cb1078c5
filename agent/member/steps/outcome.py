"""What a step tells the reconciler."""

from collections.abc import Callable
from dataclasses import dataclass

from agent.wire.status import Phase

Announce = Callable[[Phase, str, float | None], None]
"""The phase, the reason and the progress, while the step runs."""


@dataclass(frozen=True)
class Outcome:
    is_complete: bool = False
    """Nothing is left to wait for, so the step's last announcement is withdrawn."""
    then: tuple[Phase, str] | None = None
    """What to show instead, until the next step."""
    failure: str | None = None
    """The step did its job, but found that the server had failed."""
    must_clone: str | None = None
    """Why the data must be cloned again."""
