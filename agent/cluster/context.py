"""What every procedure and task of the cluster is handed."""

from dataclasses import dataclass

from agent.cluster.operations import Operations
from agent.cluster.peers import Peers
from agent.cluster.pledges import Pledges
from agent.cluster.promises import Promises
from agent.cluster.reporter import Reporter
from agent.cluster.synchronous import SynchronousReplicas
from agent.cluster.tenure import Tenure
from agent.member.state import Member
from agent.status import StatusMaker
from agent.system.waiting import TaskOwner


@dataclass(frozen=True)
class Cluster:
    member: Member
    status: StatusMaker
    reporter: Reporter
    peers: Peers
    pledges: Pledges
    promises: Promises
    synchronous: SynchronousReplicas
    operations: Operations
    background: TaskOwner
    tenure: Tenure | None
    """None without the Lease."""
