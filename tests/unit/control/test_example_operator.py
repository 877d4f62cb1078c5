"""The example operator's memory of who leads."""

import importlib.util

from tests.harness.release import CHECKOUT

_spec = importlib.util.spec_from_file_location("example", CHECKOUT / "container/operator/example_operator.py")
example = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)


def test_a_founder_that_asks_as_a_replica_does_not_shut_its_successor_out(tmp_path, monkeypatch):
    plane, members = example.ControlPlane("service", ["one", "two"], tmp_path / "record.json"), []
    monkeypatch.setattr(example, "call", lambda *_, **__: {"members": members})
    assert plane.answer({"address": "one", "systemID": "7", "timeLineID": 2})["systemID"] == "7"

    successor = {"address": "two", "systemID": "7", "timeLineID": 2}
    members.append(successor | {"intendedRole": "primary"})
    assert plane.answer(successor)["primary"] == "two"
