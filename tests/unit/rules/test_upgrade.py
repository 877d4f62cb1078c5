from agent.rules import upgrade as rules
from agent.rules.lease import LeaseRecord
from agent.wire.peer import Upgrade
from tests.harness.reports import ON_TIMELINE_2, primary, replica

UPGRADE = Upgrade(system_id="7", timeline=1, position=100, major=18)
UPGRADED = primary("a", system_id="8", upgrade=UPGRADE)


def test_the_lease_s_record_stays_in_force_if_the_old_data_went_further():
    covered = LeaseRecord(system_id="7", timeline=1, position=100, members=("a", "b"), is_released=True)
    assert rules.record_after(UPGRADE, covered) == LeaseRecord(is_released=True)
    for other in (covered.replace(position=101), covered.replace(timeline=2), covered.replace(system_id="9")):
        assert rules.record_after(UPGRADE, other) is other


def test_the_upgraded_member_stays_closed_beside_one_that_went_on():
    me = UPGRADED.model_copy(update={"led_timeline": 0})
    assert rules.why_old_cluster_goes_on(me, [replica("b")]) is None
    for other in (replica("b", 101), replica("b", **ON_TIMELINE_2), primary("b")):
        assert "b has gone on" in rules.why_old_cluster_goes_on(me, [other])


def test_a_replica_is_replaced_only_by_data_that_has_all_of_its_own():
    assert rules.upgraded_primary(replica("b"), [UPGRADED], 18) is UPGRADED
    assert rules.upgraded_primary(replica("b"), [UPGRADED], 15) is None
    for me in (replica("b", 101), replica("b", system_id="9"), primary("b")):
        assert rules.upgraded_primary(me, [UPGRADED], 18) is None
