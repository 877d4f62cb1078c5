"""The one owner of how many replicas confirm each commit, and of their names. `agent.rules.quorum` has the rules."""

import math
from collections.abc import Collection, Iterable, Iterator

from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.replication.availability import ReplicaAvailability
from agent.member.member import Member
from agent.rules import quorum
from agent.rules.lease import LeaseRecord
from agent.rules.preferred import is_preferred
from agent.rules.replication import SyncStandbys
from agent.system import clock
from agent.wire.peer import Report
from agent.wire.warnings import StatusWarning, WarningCode


def differing_settings(own: dict[str, str], others: Iterable[Report]) -> Iterator[StatusWarning]:
    unlike = [other for other in others if other.is_candidate and other.safety_settings != own]
    candidates = sorted(unlike, key=lambda other: other.name)
    for name, value in own.items() if candidates else ():
        theirs = ((other.name, other.safety_settings.get(name, value)) for other in candidates)
        if differing := [f"{their} on {member}" for member, their in theirs if their != value]:
            yield StatusWarning(
                code=WarningCode.SETTINGS_DIFFER,
                message=f"{name} is {value} on this member, but {', '.join(differing)}; give every member the same",
            )


class SynchronousReplicas:
    def __init__(self, member: Member, peers: PeerRegistry) -> None:
        self._member = member
        self._peers = peers
        self._others: dict[str, quorum.HeardSettings] = {}
        """Of the other candidates, as heard since this agent started."""
        self._lowered_at = -math.inf
        self._in_force = member.settings.synchronous_replicas
        self._availability = ReplicaAvailability(member)
        self.task = self._availability.task
        self._own_settings = member.settings
        member.warnings.add_source(self._warnings)

    @property
    def wanted(self) -> int:
        """The number that this member goes by as the primary."""
        own = self._member.live.current.synchronous_replicas
        # The number in force is that of the first site, whose members cannot be waited for from here.
        if self._member.settings.is_at_second_site:
            return own
        return quorum.agreed_replicas(own, self._in_force, (other.number for other in self._others.values()))

    @property
    def lowered_to(self) -> int | None:
        """How far the primary wants to lower the quorum. With the Lease, that must be on record first."""
        return self._availability.lowered_to

    def review(self, names: tuple[str, ...], record: LeaseRecord | None, *, is_leader: bool) -> None:
        member, live = self._member, self._peers.live()
        before, own = self._own_settings, member.live.current
        self._own_settings = own
        if own.synchronous_replicas < before.synchronous_replicas or own.synchronous_mode != before.synchronous_mode:
            self._lowered_at = clock.now()
        if not (could_write := member.could_write):
            others = [peer.report for peer in live.values() if peer.report]
            self._in_force = quorum.number_in_force(self._in_force, record, member.upstream.primary_report, others)
        candidates = {known.name for known in self._peers.known.members if known.is_candidate}
        heard = quorum.settings_that_still_count(self._others, self._lowered_at) | {
            name: quorum.HeardSettings(
                quorum.setting_of(peer.report, self._in_force), peer.report.synchronous_mode, peer.heard_at
            )
            for name, peer in live.items()
            if peer.report
        }
        self._others = {name: settings for name, settings in heard.items() if name in candidates}
        # A lower number is forgotten for good only once every candidate's setting is known.
        if could_write and (self.wanted > self._in_force or candidates <= heard.keys()):
            self._in_force = self.wanted
        number = quorum.number_to_configure(self.wanted, record, is_leader=is_leader)
        lowered_to = quorum.lowering_to_configure(self.lowered_to, record, is_leader=is_leader)
        prefers = is_preferred(own.synchronous_mode, (other.mode for other in self._others.values()))
        member.directions.sync_standbys.publish(SyncStandbys(number, names, self._in_force, prefers, lowered_to))

    def forget_all_but(self, names: Collection[str]) -> None:
        """After a forced promotion, the settings of members that are gone must not keep commits waiting."""
        self._others = {name: settings for name, settings in self._others.items() if name in names}

    def _warnings(self) -> Iterator[StatusWarning]:
        sync, is_candidate = self._member.sync_standbys, self._member.settings.candidate
        if sync.required < sync.number:
            yield StatusWarning(
                code=WarningCode.QUORUM_LOWERED,
                message=f"commits wait for {sync.required} of the {sync.number} replicas that they should, since the "
                "others are away" + ("" if sync.required else "; until one is back, a failover needs a person"),
            )
        yield from differing_settings(
            self._member.live.safety_settings, self._peers.live_reports() if is_candidate else ()
        )
