"""The primary's answer to a member that is about to clone it or rewind against it."""

from agent.wire.peer import Report


class JoinReply(Report):
    """The first release answers with a plain report, so each default is what holds for that release."""

    database: str = "postgres"
    """Where the replication role may run what pg_rewind needs."""
    links: dict[str, str] | None = None
    """The symbolic links in PGDATA, which pg_basebackup leaves out, and their targets. None if unknown."""
    always_has_closing_rule: bool = True
    """The primary's pg_hba ends in a rule for every role, whether or not its data asks for one."""
