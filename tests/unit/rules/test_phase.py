"""Which reason a waiting member shows."""

from dataclasses import replace

from agent.rules.control import StartDecision
from agent.rules.phase import describe_loss, why_waiting
from agent.rules.replication import WalSource
from agent.rules.upstream import Upstream
from agent.wire.status import Phase, Role
from tests.harness.tables import table

SOURCE = WalSource("b", "b:8000", ("b:5432",), 1, "b", False)
CLEARED = StartDecision(True, None, Phase.WAITING_FOR_PEERS)
DECIDED = StartDecision(True, "decided", Phase.WAITING_FOR_CONTROL_PLANE)
REJECTED = StartDecision(False, "rejected", Phase.FAILED)
FOLLOWING, ALONE, FOREIGN = Upstream(SOURCE, SOURCE), Upstream(absence="nobody"), Upstream(failure="foreign")


@table(
    ("role", "start_decision", "upstream", "shown"),
    {
        "a former primary shows the last decision": (
            Role.PRIMARY,
            DECIDED,
            ALONE,
            (Phase.WAITING_FOR_CONTROL_PLANE, "decided"),
        ),
        "and nothing if that gave no reason": (Role.PRIMARY, CLEARED, ALONE, None),
        "a replica with a primary waits for nothing": (Role.REPLICA, DECIDED, FOLLOWING, None),
        "unless it may not start": (Role.REPLICA, REJECTED, FOLLOWING, (Phase.FAILED, "rejected")),
        "one without says so": (Role.REPLICA, CLEARED, ALONE, (Phase.WAITING_FOR_PEERS, "lost: nobody")),
        "the controller knows better why": (Role.REPLICA, DECIDED, ALONE, (Phase.WAITING_FOR_PEERS, "lost: decided")),
        "before the first search it claims nothing": (Role.REPLICA, DECIDED, Upstream(), None),
        "what needs a person comes before a wait": (None, DECIDED, FOREIGN, (Phase.FAILED, "foreign")),
        "or shows alone": (None, CLEARED, FOREIGN, (Phase.FAILED, "foreign")),
        "of two failures, the one that keeps it down": (None, REJECTED, FOREIGN, (Phase.FAILED, "rejected")),
        "or the one that keeps it from following": (
            Role.REPLICA,
            replace(REJECTED, may_start=True),
            FOREIGN,
            (Phase.FAILED, "foreign"),
        ),
    },
)
def test_why_a_member_waits_until_it_is_permitted(role, start_decision, upstream, shown):
    assert why_waiting(role, start_decision, upstream, is_permitted=False, loss="lost: ") == shown
    assert why_waiting(role, start_decision, upstream, is_permitted=True) is None


def test_a_loss_is_told_with_its_way_out():
    assert describe_loss(None, is_wal_reset=False) == ""
    lost = describe_loss((1, 0x6C), is_wal_reset=False)
    assert "0/6C" in lost and "promote --force" in lost
    assert "pg_resetwal" in describe_loss((1, 0x6C), is_wal_reset=True)
