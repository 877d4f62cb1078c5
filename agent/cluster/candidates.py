"""Whom a primary can hand its role to, and why not the others."""

from contextlib import suppress

from agent.cluster.choose import choose, why_unfit
from agent.cluster.context import Cluster
from agent.cluster.peers import PollResult
from agent.cluster.wal_evidence import in_same_cluster
from agent.wire.address import normal_address
from agent.wire.errors import Code, Refusal
from agent.wire.peer import Report


def means_me(cluster: Cluster, wanted: str) -> bool:
    address = _as_address(wanted)
    return wanted == cluster.member.settings.name or (address is not None and cluster.peers.is_me(address))


def _as_address(text: str) -> str | None:
    with suppress(ValueError):
        return normal_address(text)
    return None


def ranked_candidates(cluster: Cluster, outcome: PollResult) -> list[Report]:
    me = cluster.reporter.report_from_memory()
    staying = [other for other in in_same_cluster(me, outcome.answers.values()) if not _is_leaving(cluster, other)]
    # One that does not stream may only be reconnecting. The catch-up tells, before writes are stopped.
    ranked = sorted(choose(staying), key=lambda other: (not other.is_streaming, -other.replayed))
    if not ranked:
        whys = [
            f"{other.name}: {_why_not(cluster, me, other) or 'PGPOD_CANDIDATE is false'}"
            for other in outcome.answers.values()
        ]
        found = "; ".join([*whys, *outcome.silent.values()]) or "there is no other member"
        raise Refusal(Code.NO_CANDIDATE, f"no replica can take over ({found}); bring one back first")
    return ranked


def named_candidate(cluster: Cluster, wanted: str, outcome: PollResult) -> Report:
    address = _as_address(wanted)
    known = next((known for known in cluster.peers.known.members if known.name == wanted), None)
    by_address = cluster.peers.peer(address).report if address in cluster.peers.addresses() and address else None
    candidate = outcome.answers.get(wanted) or outcome.answers.get(by_address.name if by_address else "")
    if not candidate:
        why = outcome.silent.get(known.address if known else address or "")
        why = why or f"it is not a member; they are {', '.join(outcome.answers) or 'none but this one'}"
    else:
        why = _why_not(cluster, cluster.reporter.report_from_memory(), candidate)
    if why or not candidate:
        raise Refusal(Code.NO_CANDIDATE, f"{wanted} cannot take over: {why}")
    return candidate


def _is_leaving(cluster: Cluster, other: Report) -> bool:
    return cluster.tenure is not None and cluster.tenure.is_leaving(other.name)


def _why_not(cluster: Cluster, me: Report, other: Report) -> str | None:
    if other.system_id != me.system_id:
        return "it does not hold this cluster's data"
    if _is_leaving(cluster, other):
        return "its Pod is being deleted"
    return why_unfit(other)
