"""The verdict of `pgpod status --check`."""

import pytest

from agent.cli.health import cluster_problems
from agent.wire.status import ClusterReply


def member(name, **fields):
    usual = {"name": name, "cluster": "c", "address": name, "pgAddress": name, "sessionID": "s", "phase": "running"}
    return usual | {"pod": {"metadata": {"name": name}}, "isPodReady": True, "isWalReceiverActive": True} | fields


PRIMARY = member("a", isPrimary=True, isWalReceiverActive=False)


@pytest.mark.parametrize(
    ("members", "problems"),
    [
        ([PRIMARY, member("b", warnings=[{"code": "inactive_slot", "message": "…"}])], []),
        ([member("b")], ["no member is the primary"]),
        ([PRIMARY, member("b", isPrimary=True)], ["a and b are each a primary"]),
        ([PRIMARY, {"address": "b:8000", "error": "refused"}], ["b:8000 does not answer"]),
        ([PRIMARY, member("b", phase="fenced")], ["b is fenced"]),
        ([PRIMARY, member("b", isPodReady=False)], ["b: not ready"]),
        ([PRIMARY, member("b", isWalReceiverActive=False)], ["b is not streaming"]),
        ([PRIMARY | {"reason": "commits wait"}], ["a: commits wait"]),
    ],
)
def test_what_counts_as_trouble(members, problems):
    assert cluster_problems(ClusterReply(primary=None, members=members)) == problems
