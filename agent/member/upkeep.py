"""The primary's chores on its own server: its roles, and the checkpoint that a promotion leaves owing."""

import asyncio
from contextlib import suppress

from agent.member.inspection import Inspection
from agent.member.reserve import keep_reserve
from agent.member.state import Member
from agent.postgres import foreign_files, locations, tablespaces
from agent.postgres.passwords import make_verifier, matches
from agent.postgres.roles import keep_password, keep_roles, own_roles_version
from agent.postgres.session import USUAL_DATABASE, SqlError
from agent.system.files import Record
from agent.system.waiting import PeriodicTask
from agent.wire.base import Model
from agent.wire.errors import OperationalError
from agent.wire.join import JoinReply
from agent.wire.peer import Report

_INTERVAL_SECONDS = 300
# No replica can connect while its role is locked out, so that is looked for more often.
_WATCH_SECONDS = 10
_CHECKPOINT_SECONDS = 600
# The first writes after a promotion go before the checkpoint's own.
_BREATH_SECONDS = 0.3


class _Seen(Model):
    superuser: str | None = None
    """A verifier of the password as the settings last gave it."""


class Upkeep:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._passwords = Record(member.layout.state / "passwords.json", _Seen(), member.layout.account)
        self._turn = asyncio.Lock()
        self.inspection = Inspection(member)
        self._granted_in = USUAL_DATABASE
        self.task = PeriodicTask("keeping roles", self._keep, _INTERVAL_SECONDS)
        self.watching = PeriodicTask("watching the agent's roles", self._watch_roles, _WATCH_SECONDS)
        self._roles_version: object = None
        member.changed.on_difference(self._circumstances, self.task.wake)

    def _circumstances(self) -> object:
        member = self._member
        return member.observer.is_primary and member.postmaster.child

    async def _watch_roles(self) -> None:
        # The status already says why the server does not answer.
        with suppress(SqlError):
            if self._member.observer.is_primary and await own_roles_version(self._member.sql) != self._roles_version:
                self.task.wake()

    async def _keep(self) -> None:
        member = self._member
        password = member.secrets.read("postgres_password")
        if self._passwords.value.superuser is None:
            # Existing data keeps its password, as under the official image. Only a change is applied.
            self._passwords.save(_Seen(superuser=make_verifier(password) if password else ""))
        if not member.observer.is_primary:
            return
        await asyncio.to_thread(keep_reserve, member)
        if self._owes_checkpoint():
            await asyncio.sleep(_BREATH_SECONDS)
        await self.prepare_for_replicas()
        if password and not matches(password, self._passwords.value.superuser):
            await keep_password(member.sql, member.settings.postgres_user, password)
            self._passwords.save(_Seen(superuser=make_verifier(password)))

    def _owes_checkpoint(self) -> bool:
        control = self._member.observer.read_control()
        return control is not None and control.checkpoint_timeline < self._member.observer.timeline

    async def reply_to_joiner(self, report: Report) -> JoinReply:
        """Refuses where the copy would fail, since a rewind that fails half-way ruins the other member's data."""
        member = self._member
        layout = member.layout
        await asyncio.to_thread(tablespaces.check_present, layout.pgdata, f"{member.settings.name} cannot be copied")
        await asyncio.to_thread(locations.remove_closed_lost_and_found, layout)
        if closed := await asyncio.to_thread(foreign_files.unreadable, layout):
            raise OperationalError(
                f"PostgreSQL on {member.settings.name} may not read {closed[0]}, so it cannot be copied; "
                "move that out of PGDATA, or change its owner"
            )
        links = await asyncio.to_thread(foreign_files.links, layout.pgdata)
        return JoinReply(**dict(report), database=self._granted_in, links=links, always_has_closing_rule=False)

    async def prepare_for_replicas(self) -> None:
        """pg_rewind learns the timeline from the last checkpoint, and the archive from the first segment."""
        member = self._member
        async with self._turn:
            if member.observer.is_primary:
                version = await own_roles_version(member.sql)
                await keep_roles(member.sql, member.settings, member.secrets)
                self._roles_version = version
                self._granted_in = member.sql.database
            if member.observer.is_primary and self._owes_checkpoint():
                session = member.new_session()
                try:
                    await session.query("checkpoint", timeout=_CHECKPOINT_SECONDS)
                    if member.settings.archives:
                        await session.query("select pg_switch_wal()")
                finally:
                    session.close()
