"""What a member asks of the source that PGPOD_STANDBY_OF names. `agent.host.source` and the archive have real ones."""

from typing import TYPE_CHECKING, Protocol

from agent.postgres.timelines import History

if TYPE_CHECKING:
    from agent.rules.source import SourceView


class Source(Protocol):
    """Every call has a time limit."""

    @property
    def description(self) -> str:
        """Its hosts, or the archive's place. It holds no secret."""

    @property
    def database(self) -> str:
        """Where its role may run what pg_rewind needs."""

    async def look(self, *, is_thorough: bool) -> "SourceView":
        """Asks every host at once, and never raises. Unless `is_thorough`, an archive may show less than it has."""

    async def ensure_slot(self, endpoint: str, name: str, *, afresh: bool) -> None:
        """`afresh` replaces one that nobody reads, since it may have been invalidated."""

    async def lacks_wal(self, endpoint: str, history: History, position: int) -> bool:
        """Whether that host has removed the WAL at this position of its history."""

    async def why_member_refuses(self, endpoints: tuple[str, ...]) -> str | None:
        """Why another member's PostgreSQL does not let this one log in to replicate, if it does not."""
