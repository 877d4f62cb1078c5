"""What `pgpod status --check` counts as trouble. Warnings do not count, since a member with one still works."""

from agent.wire.status import ClusterReply, Phase, SilentMember, Status


def cluster_problems(cluster: ClusterReply) -> list[str]:
    answered = [member for member in cluster.members if isinstance(member, Status)]
    primaries = [member.name for member in answered if member.is_primary]
    problems = []
    if len(primaries) > 1:
        problems.append(f"{' and '.join(primaries)} are each a primary")
    elif not primaries and not cluster.standby_leader:
        problems.append("no member is the primary")
    return problems + [problem for member in cluster.members if (problem := member_problem(member))]


def member_problem(member: Status | SilentMember) -> str | None:
    if isinstance(member, SilentMember):
        return f"{member.name or member.address} does not answer"
    if member.phase is not Phase.RUNNING:
        return f"{member.name} is {member.phase}"
    if member.reason or not member.is_pod_ready:
        return f"{member.name}: {member.reason or 'not ready'}"
    # A standby leader that follows an archive never streams, and one that should says so in `reason`.
    if not member.is_primary and not member.is_standby_leader and not member.is_wal_receiver_active:
        return f"{member.name} is not streaming"
    return None
