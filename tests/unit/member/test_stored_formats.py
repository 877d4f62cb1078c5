"""What a release stored opens in every later one. Add to these texts; never change them."""

import pytest

from agent.cluster.operations.runner import OperationRunner
from agent.host.data_directory import StateDirectory
from agent.member.config.live_settings import LiveSettings
from agent.member.intent_store import IntentStore
from agent.postgres.layout import Layout
from agent.rules.lease import LeaseRecord
from agent.settings.model import Settings
from agent.system.account import Account
from agent.system.waiting import Notifier, TaskOwner
from agent.wire.errors import ConfigError

INTENT_1 = """{"format":1,"role":"primary","upstream":null,"chosenOnTimeline":0,"isFenced":true,
"handover":{"id":"9f.b","name":"b","address":"b:8000"},"reinit":null,"isRewinding":false,"systemId":"77",
"volume":"0a1b2c","reserved":{"timeline":4,"by":"b"},"ledTimeline":3,"lineage":{"3":"18f-aa"},"revoked":["5e.a"],
"tookOver":"7c.a"}"""
OPERATIONS_1 = """{"format":1,"entries":[{"operation":{"id":"9f","kind":"switchover","state":"running",
"startedAt":"2030-01-31T12:00:00.000000Z","steps":[{"name":"choose","seconds":0.1}],"error":null,"result":null},
"keys":["k"],"signature":"{}","isRefusal":false}]}"""
SETTINGS_1 = """{"format":1,"accepted":{"parameters":{"work_mem":"8MB"},"pgHba":["host all all all reject"]},
"started":{"parameters":{},"pgHba":[]}}"""
LEASE_1 = """{"format":1,"leader":"a_0a1b2c","isReleased":true,"systemId":"77","members":["a","b"],"synchronous":1,
"timeline":3,"forks":[[1,100],[2,200]],"position":300,"isFinal":true,"reserved":3,"successor":"b:8000"}"""


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "data", tmp_path, tmp_path / "run", Account.for_data(tmp_path))


def test_format_1_of_the_state_directory(layout):
    for name, text in {"intent": INTENT_1, "operations": OPERATIONS_1, "settings": SETTINGS_1}.items():
        (layout.state / f"{name}.json").write_text(text)

    intent = IntentStore(StateDirectory(layout), Notifier()).value
    assert (intent.role, intent.is_fenced, intent.handover.address, intent.volume) == (
        "primary",
        True,
        "b:8000",
        "0a1b2c",
    )
    assert (intent.system_id, intent.reserved.timeline, intent.led_timeline, intent.lineage) == (
        "77",
        4,
        3,
        {3: "18f-aa"},
    )
    assert (intent.revoked, intent.took_over) == (("5e.a",), "7c.a")

    operation = (
        OperationRunner(StateDirectory(layout), TaskOwner(), lambda: None, list)
        .repeated("switchover", "{}", "k")
        .operation
    )
    assert (operation.id, operation.state, operation.error.code) == ("9f", "failed", "interrupted")

    live = LiveSettings(Settings(), StateDirectory(layout))
    assert live.fall_back("a bad edit", to_last_start=False)
    assert (live.config.parameters, live.config.pg_hba) == ({"work_mem": "8MB"}, ("host all all all reject",))


def test_format_1_of_the_lease():
    record = LeaseRecord.model_validate_json(LEASE_1)
    assert (record.leader, record.is_released, record.system_id, record.members) == ("a_0a1b2c", True, "77", ("a", "b"))
    assert (record.synchronous, record.timeline, record.forks) == (1, 3, ((1, 100), (2, 200)))
    assert (record.position, record.is_final, record.reserved, record.successor) == (300, True, 3, "b:8000")


@pytest.mark.parametrize(("text", "words"), [('{"format":2}', "the release that wrote it"), (INTENT_1[:40], "damaged")])
def test_a_later_format_or_a_damaged_file_is_refused_and_left_alone(layout, text, words):
    (layout.state / "intent.json").write_text(text)
    with pytest.raises(ConfigError, match=words):
        IntentStore(StateDirectory(layout), Notifier())
    assert (layout.state / "intent.json").read_text() == text
