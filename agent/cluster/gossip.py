"""Keeps reports flowing: at once when this member changes, often while something is amiss, and else seldom."""

from collections.abc import Collection, Iterable, Mapping

from agent.cluster.context import Cluster
from agent.system import clock
from agent.system.waiting import PeriodicTask
from agent.wire.peer import KnownMember
from agent.wire.status import Role

_QUIET_SECONDS = 10
_AMISS_SECONDS = 1
FORGET_SECONDS = 1800


def still_members(
    remembered: Iterable[KnownMember], listed: Collection[str], seconds_unseen: Mapping[str, float]
) -> list[KnownMember]:
    return [known for known in remembered if known.address in listed or seconds_unseen[known.name] < FORGET_SECONDS]


class Gossip:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._headline: object = None
        self._has_news = False
        self._was_settled = False
        self._seen_at: dict[str, float] = {}
        self.task = PeriodicTask("asking the other members", self._exchange, _QUIET_SECONDS)
        cluster.member.changed.listen(self._on_change)
        cluster.member.changed.on_difference(self._unreached, self.task.wake)

    def _unreached(self) -> list[str]:
        return [peer.address for peer in self._cluster.peers.live().values() if peer.is_yet_to_be_reached]

    def _is_settled(self) -> bool:
        member = self._cluster.member
        return member.observer.is_primary or (member.observer.is_streaming and member.guidance.primary is not None)

    def _on_change(self) -> None:
        member = self._cluster.member
        intent, observer = member.intent, member.observer
        headline = intent.role, intent.upstream, observer.is_primary, observer.system_id, member.is_terminating
        # A handover has its own calls, and every other would lengthen the gap in writes.
        is_opening = intent.wants_writes and member.postmaster.is_alive and not observer.is_primary
        if headline != self._headline and not intent.handover and not is_opening:
            self._headline, self._has_news = headline, True
            self.task.wake()
        if self._is_settled() != self._was_settled:
            self._was_settled = not self._was_settled
            self.task.wake()

    async def _exchange(self) -> float:
        cluster = self._cluster
        member, peers = cluster.member, cluster.peers
        now = clock.now()
        has_news, self._has_news = self._has_news, False
        peers.prune()
        self._forget(now)
        due_at = {address: self._due_at(address) for address in peers.addresses()}
        due = [
            address for address, moment in due_at.items() if moment <= now and not peers.peer(address).calls_under_way
        ]
        if (has_news or due) and not (member.intent.handover and member.postmaster.process):
            cluster.background.start(peers.ask(None if has_news else due))
        return min(max(_AMISS_SECONDS, min(due_at.values(), default=now + _QUIET_SECONDS) - now), _QUIET_SECONDS)

    def _due_at(self, address: str) -> float:
        member, peers = self._cluster.member, self._cluster.peers
        peer = peers.peer(address)
        if peer.is_yet_to_be_reached:
            return peer.session_since if peer.asked_at < peer.session_since else peer.asked_at + _AMISS_SECONDS * 0.9
        if not self._is_settled() or not (peer.report or peer.error or peers.is_me(address)):
            return peer.asked_at + _AMISS_SECONDS * 0.9
        if member.intent.role is Role.PRIMARY:
            # A silent member may be this one's successor.
            is_missed = peer.error and (address in peers.listed or not member.settings.uses_lease)
            return peer.asked_at + (_AMISS_SECONDS if is_missed else _QUIET_SECONDS) * 0.9
        # The primary calls its replicas, so they call only when it is late.
        is_upstream = address == member.intent.upstream
        return max(peer.asked_at, peer.heard_at if is_upstream else member.primary_heard_at) + _QUIET_SECONDS * 1.2

    def _forget(self, now: float) -> None:
        member, peers = self._cluster.member, self._cluster.peers
        seen = {*peers.live(), *(sender["applicationName"] for sender in member.observer.senders)}
        self._seen_at = {
            known.name: now
            if known.name in seen or known.address in peers.listed or not member.observer.is_primary
            else self._seen_at.get(known.name, now)
            for known in peers.known.members
        }
        unseen = {name: now - moment for name, moment in self._seen_at.items()}
        peers.known.replace(still_members(peers.known.members, peers.listed, unseen))
