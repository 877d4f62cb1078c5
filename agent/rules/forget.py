"""Whether a member may be forgotten."""

from collections.abc import Collection, Mapping

from agent.rules.control import ControlView
from agent.wire.errors import Code, Refusal
from agent.wire.peer import Report


def address_to_forget(
    name: str,
    me: Report,
    answers: Mapping[str, Report],
    control: ControlView,
    *,
    forgotten: Mapping[str, str],
    streaming: Collection[str],
    synchronous: int,
) -> str:
    """Raises `Refusal`.

    Only a running primary forgets. Otherwise forgetting would be a way around asking who has the latest data.
    """
    if not (me.is_primary and me.may_write) and not me.leads_standby:
        raise Refusal(Code.NO_PRIMARY, f"{me.name} is no running primary, and only that can forget; ask the primary")
    if name == me.name:
        raise Refusal(Code.IS_PRIMARY, f"{name} is the primary; switch over, stop it, and ask again")
    if name in answers or name in streaming:
        raise Refusal(
            Code.MEMBER_ALIVE, f"{name} still answers or streams, and would be a member again at once; stop it"
        )
    addresses = {pod: listed.address or "" for pod, listed in control.pods.items()}
    addresses |= {**forgotten, **{known.name: known.address for known in me.members}}
    if name not in addresses and not (control.last_record and name in control.last_record.members):
        others = ", ".join(known.name for known in me.members) or "none"
        raise Refusal(Code.UNKNOWN_MEMBER, f"no member is named {name}; the others are {others}")
    left = [known for known in me.members if known.is_candidate and known.name != name]
    if len(left) < synchronous:
        raise Refusal(
            Code.NO_QUORUM,
            f"without {name}, {len(left)} of the {synchronous} replicas that each commit needs would be left; "
            "lower synchronous_replicas first",
        )
    return addresses.get(name, "")
