"""`admit`, over every request in every situation."""

from itertools import product

import pytest

from agent.rules.admit import View, admit
from agent.rules.control import ControlView
from agent.rules.intent import Intent
from agent.rules.lease import LeaseView
from agent.wire.errors import Refusal
from agent.wire.operations import DemoteRequest, PromoteRequest, ReinitRequest, Request, SwitchoverRequest
from agent.wire.status import Role
from tests.harness.reports import blank, primary, replica

FLAGS = (False, True)
REQUESTS = [
    ("promote", PromoteRequest()),
    ("promote", PromoteRequest(force=True)),
    ("demote", DemoteRequest(primary="b")),
    ("demote", DemoteRequest(primary="a")),
    ("switchover", SwitchoverRequest()),
    ("reinit", ReinitRequest()),
    ("reinit", ReinitRequest(discard=True)),
    *((kind, Request()) for kind in ("fence", "unfence", "restart")),
]
CONTROL = {False: ControlView(), True: ControlView(lease=LeaseView("a_v", None))}
CASES = [
    (
        Intent(role=me.role, is_fenced=is_fenced),
        View(me, others, others[0] if others else None, can_replicate, CONTROL[uses_lease]),
    )
    for make, is_terminating, is_fenced, can_replicate, uses_lease in product((primary, replica, blank), *[FLAGS] * 4)
    for me in [make("a", is_terminating=is_terminating)]
    for others in ((), (replica("b"),), (primary("b"),), (primary("b", system_id="8"),))
]


def outcome(before, kind, request, view):
    try:
        return admit(before, kind, request, view)
    except Refusal as refusal:
        return refusal.code


def expected_refusal(before, kind, request, view):
    me, other = view.me, view.named
    is_blank = not me.system_id
    has_rival = other and other.is_primary and not me.is_primary
    rules = {
        "promote": lambda: [
            (before.is_fenced, "fenced"),
            (is_blank, "not_ready"),
            (has_rival and (view.control.lease or not request.force), "primary_alive"),
        ],
        "demote": lambda: [
            (request.primary == "a:8000", "invalid_request"),
            (other and other.system_id == "8" and not is_blank, "wrong_cluster"),
            (not view.can_replicate, "invalid_settings"),
        ],
        "reinit": lambda: [
            (before.is_fenced, "fenced"),
            (me.is_primary, "is_primary"),
            (not has_rival, "no_primary"),
        ],
        "switchover": lambda: [(before.is_fenced, "fenced")],
        "restart": lambda: [(before.is_fenced, "fenced"), (is_blank, "not_ready")],
    }.get(kind, list)()
    stopping = [(me.is_terminating and "fence" not in kind, "not_ready")]
    return next((code for holds, code in stopping + rules if holds), None)


@pytest.mark.parametrize(("kind", "request_"), REQUESTS)
def test_each_request_is_refused_by_name_or_changes_only_what_it_asks_for(kind, request_):
    for before, view in CASES:
        intent = outcome(before, kind, request_, view)
        if refusal := expected_refusal(before, kind, request_, view):
            assert intent == refusal, view
            continue
        role = {"promote": Role.PRIMARY, "demote": Role.REPLICA, "reinit": Role.REPLICA}.get(kind, before.role)
        assert (intent.role, intent.upstream) == (role, "b:8000" if kind in ("demote", "reinit") else None)
        assert intent.is_fenced == {"fence": True, "unfence": False}.get(kind, before.is_fenced)
        assert intent.reinit == (None if kind != "reinit" else "discard" if request_.discard else "set_aside")


@pytest.mark.parametrize(("kind", "request_"), REQUESTS)
def test_a_guard_that_does_not_hold_comes_before_everything(kind, request_):
    for before, view in CASES:
        assert outcome(before, kind, request_.model_copy(update={"member": "b"}), view) == "wrong_member"
        assert outcome(before, kind, request_.model_copy(update={"expected_timeline": 9}), view) == "timeline_changed"
        guarded = request_.model_copy(update={"member": "a", "expected_timeline": view.me.timeline})
        assert outcome(before, kind, guarded, view) == outcome(before, kind, request_, view)


@pytest.mark.parametrize(("kind", "request_"), REQUESTS)
def test_a_change_of_roles_that_a_caller_began_keeps_all_waiting_but_a_fence_and_its_own_kind(kind, request_):
    def during(operation):
        return outcome(Intent(), kind, request_, View(replica("a"), (primary("b"),), operation=operation))

    assert (during(("demote", "1")) == "busy") == (kind not in ("fence", "demote"))
    assert during(("failover", "1")) == during(None)
