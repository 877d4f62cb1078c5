"""What a control plane says, for the rules that are tested without one. The member under test is `a`, on volume `v`."""

from agent.rules.control import ControlView, ListedMember
from agent.rules.lease import LeaseRecord, LeaseView, ObservedLease
from agent.wire.errors import Refusal

NAMES_ME = ControlView(named_primary="a:8000", names_me=True)
NAMES_ANOTHER = ControlView(named_primary="b:8000")
MISSING = ObservedLease(None, None, 10, None, 0)


def operator(primary="a:8000", **changes):
    return ControlView(has_operator=True, named_primary=primary, names_me=primary == "a:8000", **changes)


def record(**changes):
    fields = {"leader": "a_v", "lock_id": "here", "system_id": "7", "members": ("a", "b", "c"), "timeline": 1}
    return LeaseRecord(**fields | {"reserved": 1} | changes)


def observed(version=5, **changes):
    written = record(**changes)
    return ObservedLease(str(version), None if written.is_released else written.leader, 10, written, 0)


def lease_view(seen, **changes):
    fields = {"last_record": seen and seen.record, "is_mine": seen is not None and seen.holder == "a_v"}
    return LeaseView("a_v", seen, **fields | {"delete_command": "kubectl delete lease"} | changes)


def under_lease(seen, *, pods="abc", terminating="", unavailable=None, **changes):
    return ControlView(
        lease=lease_view(seen, **changes),
        unavailable=unavailable,
        system_id=seen.record.system_id if seen and seen.record else None,
        pods={name: ListedMember(f"{name}:8000", None, name in terminating) for name in pods},
    )


def refusal_code(check, *args, **kwargs):
    """None if the check passes."""
    try:
        check(*args, **kwargs)
    except Refusal as refusal:
        return refusal.code
    return None
