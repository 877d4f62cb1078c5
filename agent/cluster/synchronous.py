"""How many replicas confirm each commit. That number is the cluster's, although each member has a setting for it.

A primary raises it to its own setting. It falls only as far as every candidate's setting has, so one member with a
lower setting cannot make the cluster asynchronous.
"""

from collections.abc import Collection, Iterable, Iterator

from agent.cluster.peers import Peers
from agent.control.lease import LeaseRecord
from agent.member.state import Member
from agent.settings.safety import safety_settings
from agent.wire.peer import Report
from agent.wire.warnings import StatusWarning, WarningCode


def agreed_replicas(own_setting: int, in_force: int, others_settings: Iterable[int]) -> int:
    return max(own_setting, min(in_force, max(others_settings, default=0)))


def differing_settings(own: dict[str, str], others: Iterable[Report]) -> Iterator[StatusWarning]:
    candidates = sorted((other for other in others if other.is_candidate), key=lambda other: other.name)
    for name, value in own.items():
        theirs = ((other.name, other.safety_settings.get(name, value)) for other in candidates)
        if differing := [f"{their} on {member}" for member, their in theirs if their != value]:
            yield StatusWarning(
                code=WarningCode.SETTINGS_DIFFER,
                message=f"{name} is {value} on this member, but {', '.join(differing)}; give every member the same",
            )


class SynchronousReplicas:
    def __init__(self, member: Member, peers: Peers) -> None:
        self._member = member
        self._peers = peers
        self._others_settings: dict[str, int] = {}
        """As heard since this agent started, so that a lowered setting and a restart free a lone survivor."""
        self._own_settings = safety_settings(member.settings)
        self.in_force = member.settings.synchronous_replicas
        """The number that the present or the last primary went by."""
        member.warnings.add_source(self._warnings)

    @property
    def wanted(self) -> int:
        """The number that this member goes by as the primary."""
        own = self._member.settings.synchronous_replicas
        return agreed_replicas(own, self.in_force, self._others_settings.values())

    def review(self, record: LeaseRecord | None, *, holds_lease: bool) -> None:
        member, others = self._member, self._peers.live_reports()
        if not member.may_write:
            self.in_force = self._learn_number_in_force(record, others)
        candidates = {known.name for known in self._peers.known.members if known.is_candidate}
        heard = self._others_settings | {other.name: self._setting_of(other) for other in others}
        self._others_settings = {name: setting for name, setting in heard.items() if name in candidates}
        if member.may_write and (self.wanted > self.in_force or candidates <= heard.keys()):
            self.in_force = self.wanted
        # The Lease has a change on record before PostgreSQL goes by it.
        if record and holds_lease and record.synchronous_in_force is not None:
            member.guide(synchronous_replicas=record.synchronous_in_force)
        else:
            member.guide(synchronous_replicas=max(self.wanted, record.synchronous if record else 0))

    def _learn_number_in_force(self, record: LeaseRecord | None, others: Collection[Report]) -> int:
        if record and record.synchronous_in_force is not None:
            return record.synchronous_in_force
        recorded = record.synchronous if record else 0
        if primary := self._member.primary_report:
            told = primary.synchronous_in_force
            return max(recorded, int(primary.is_synchronous) if told is None else told)
        return max(recorded, self.in_force, *(other.synchronous_in_force or 0 for other in others))

    def _setting_of(self, other: Report) -> int:
        if other.synchronous_setting is not None:
            return other.synchronous_setting
        # The first release says only whether its setting is above zero.
        return max(1, self.in_force) if other.is_synchronous else 0

    def disregard_members_but(self, names: Collection[str]) -> None:
        """After a forced promotion, the settings of members that are gone must not keep commits waiting."""
        self._others_settings = {name: setting for name, setting in self._others_settings.items() if name in names}

    def _warnings(self) -> Iterable[StatusWarning]:
        is_candidate = self._member.settings.candidate
        return differing_settings(self._own_settings, self._peers.live_reports() if is_candidate else ())
