"""The one owner of this member's copy of the cluster's shared state. `agent.rules.shared` says how it changes."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Concatenate, ParamSpec

import orjson

from agent.member.member import Member
from agent.rules import shared as rules
from agent.system import clock
from agent.wire.base import rfc3339
from agent.wire.shared import SharedState
from agent.wire.warnings import StatusWarning, WarningCode

P = ParamSpec("P")
_FLUSH_SECONDS = 2


class SharedStateStore:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._record = member.host.state.open("cluster.json", SharedState())
        self.digest = ""
        """Goes into every report, so that members notice when their copies differ."""
        self.forgotten: Mapping[str, str] = {}
        """The addresses of forgotten members, by name."""
        self._save(rules.for_cluster(self.value, member.intent.system_id))
        member.changed.on_difference(lambda: member.intent.system_id, self._follow_system_id)
        member.warnings.add_source(self._warnings)

    @property
    def value(self) -> SharedState:
        return self._record.value

    @property
    def is_paused(self) -> bool:
        pause = self.value.pause
        return pause.is_paused and rules.is_paused(pause, clock.wall_time())

    def apply(
        self, transition: Callable[Concatenate[SharedState, P], SharedState], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Counts at once. The other members learn of it within moments, if they can be reached."""
        before = self.value
        if (state := transition(before, *args, **kwargs)) is not before and state != before:
            self._save(state)
            self._member.changed.notify()

    async def flush(self) -> None:
        await self._record.flush(_FLUSH_SECONDS)

    def _save(self, state: SharedState) -> None:
        self._record.save(state)
        content = orjson.dumps(state.model_dump(mode="json"), option=orjson.OPT_SORT_KEYS)
        self.digest, self.forgotten = hashlib.sha256(content).hexdigest()[:16], rules.forgotten_members(state)

    def _follow_system_id(self) -> None:
        self.apply(rules.for_cluster, self._member.intent.system_id)

    def _warnings(self) -> Iterator[StatusWarning]:
        if self.is_paused:
            until = self.value.pause.until
            end = f"until {rfc3339(until)[:19]}Z, or until `pgpod resume`" if until else "until `pgpod resume`"
            yield StatusWarning(code=WarningCode.PAUSED, message=f"the cluster is paused: nothing fails over {end}")
