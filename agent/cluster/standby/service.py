"""The parts of a standby cluster. They are loaded only where PGPOD_STANDBY_OF is set."""

from agent.cluster.control.plane import ControlPlane
from agent.cluster.ledger import Ledger
from agent.cluster.peers.registry import PeerRegistry
from agent.cluster.peers.reports import ReportBuilder
from agent.cluster.standby.demotion import ClusterDemotion
from agent.cluster.standby.leadership import StandbyLeadership
from agent.cluster.standby.promotion import StandbyPromotion
from agent.cluster.standby.switchover import StandbySwitchover
from agent.cluster.standby.upstream import StandbyUpstream
from agent.cluster.standby.watch import SourceWatch
from agent.member.health import HealthMonitor
from agent.member.member import Member


class Standby:
    def __init__(
        self,
        member: Member,
        health: HealthMonitor,
        control: ControlPlane,
        peers: PeerRegistry,
        reports: ReportBuilder,
        ledger: Ledger,
    ) -> None:
        assert member.host.source
        self.watch = watch = SourceWatch(member, member.host.source)
        self.upstream = StandbyUpstream(member, watch)
        self.leadership = StandbyLeadership(member, health, control, peers, reports)
        self.promotion = StandbyPromotion(member, control, peers, reports, ledger, watch, self.leadership)
        self.demotion = ClusterDemotion(member, control, peers, reports, watch)
        self.switchover = StandbySwitchover(member, control, peers, reports)
