import pytest

from agent.rules.control import ControlView, ListedMember
from agent.rules.forget import address_to_forget
from agent.wire.errors import Refusal
from agent.wire.peer import KnownMember
from tests.harness.reports import primary, replica

MEMBERS = tuple(KnownMember(name=name, address=f"{name}:8000", is_candidate=name != "d") for name in "bcd")
ME = primary("a", members=MEMBERS)


def outcome(name="c", me=ME, answers=(), control=None, **more):
    options = {"forgotten": {}, "streaming": (), "synchronous": 1} | more
    try:
        return address_to_forget(name, me, dict.fromkeys(answers), control or ControlView(), **options)
    except Refusal as refusal:
        return refusal.code


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, "c:8000"),
        ({"me": replica("a", members=MEMBERS)}, "no_primary"),
        ({"name": "a"}, "is_primary"),
        ({"answers": ["c"]}, "member_alive"),
        ({"streaming": ["c"]}, "member_alive"),
        ({"name": "z"}, "unknown_member"),
        ({"name": "z", "forgotten": {"z": "z:8000"}}, "z:8000"),
        ({"name": "z", "control": ControlView(pods={"z": ListedMember("z:8000", None, False)})}, "z:8000"),
        ({"synchronous": 2}, "no_quorum"),
        ({"name": "d", "synchronous": 2}, "d:8000"),
    ],
)
def test_only_a_primary_forgets_and_only_a_member_that_is_gone_and_can_be_spared(case, expected):
    assert outcome(**case) == expected
