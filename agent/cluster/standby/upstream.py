"""What the `UpstreamSelector` asks in a standby cluster."""

from dataclasses import replace

from agent.cluster.standby.watch import SourceWatch
from agent.member.member import Member
from agent.rules import standby as rules
from agent.rules.replication import WalSource
from agent.rules.upstream import Upstream
from agent.wire.peer import Report


class StandbyUpstream:
    def __init__(self, member: Member, watch: SourceWatch) -> None:
        self._member = member
        self._watch = watch

    def of_leader(self, before: WalSource | None) -> Upstream:
        return self._watch.upstream(before)

    def checked(self, me: Report, chosen: Upstream) -> Upstream:
        """Withholds an upstream that this member must not be rewound to."""
        site, upstream = self._member.intent.site, chosen.primary_report
        if not site or not upstream or not chosen.primary:
            return chosen
        held = Upstream(has_live_source=chosen.has_live_source)
        if kept := rules.why_wal_is_kept(me, upstream, site):
            return replace(held, failure=kept)
        if rules.is_merely_behind(me, upstream, site):
            return replace(
                held,
                absence=f"{chosen.primary.address} is on timeline {upstream.timeline}, and this member on "
                f"{me.timeline}, so it is followed once it has caught up",
            )
        return replace(chosen, concern=self._watch.obstacle)

    def describe_absence(self, others: list[Report]) -> str:
        site = self._member.intent.site
        if site and (leader := rules.live_leader(site, others)):
            return f"the standby leader {leader.name} is not running yet (it is {leader.phase}); see its status"
        return "the standby cluster has no live leader"
