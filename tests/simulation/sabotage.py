"""Switches one safety rule off, to show that seeds find the fault that it prevents.

The agent's source is edited as it is imported, so this must come before any import of the agent. `sabotage.json` has
seeds that catch each; `python -m tests.simulation --find-catches` finds them anew.
"""

import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder, SourceFileLoader


@dataclass(frozen=True)
class Edit:
    module: str
    old: str
    new: str


SABOTAGES = {
    "promise-forgotten-at-restart": [
        Edit("cluster.promises", "[Promise(self._started_at + lease_duration)] if lease_duration else []", "[]")
    ],
    "promise-not-kept": [Edit("cluster.answers", "cluster.promises.give(request)", "pass")],
    "lost-lease-reply": [Edit("control.lease", "self.seen.version in self._unanswered", "False")],
    "namesake": [Edit("control.lease", "seen.record.lock_id != self._lock_id", "False")],
    "no-watchdog": [Edit("member.loop", "if could_write and", "if False and")],
    "no-quorum": [Edit("cluster.choose", "if len(names) < needed:", "if False:")],
    "lost-wal": [Edit("cluster.wal_evidence", "if furthest <= end_of(me):", "if True:")],
    "timeline-reservation": [Edit("cluster.choose", "max(reserved_in_lease, *reserved, ", "max(0, ")],
    "older-timeline-name": [Edit("member.state", "if is_unproven else", "if False else")],
    "handover-replay": [Edit("cluster.answers", " and sample.replayed >= request.report.position", "")],
    "failsafe-any": [
        Edit("cluster.tenure", "if refusals := [", "if len(replies) == len(refusals := ["),
        Edit(
            "cluster.tenure", "isinstance(reply, BaseException)]:", "isinstance(reply, BaseException)]) and refusals:"
        ),
    ],
    "max-lag": [Edit("cluster.choose", "if is_behind:", "if False:")],
    "silent-candidates": [
        Edit("cluster.opening", "    if silent:\n        return (", "    if False:\n        return (")
    ],
    "found-twice": [
        Edit(
            "cluster.opening",
            "    for other in answers:\n        if other.holding is not",
            "    return None\n    for other in answers:\n        if other.holding is not",
        )
    ],
    "fence-not-durable": [Edit("cluster.commands", 'await self._record("PostgreSQL is down")', "pass")],
    "final-position": [Edit("member.observer", "return end == self._end_of_wal", "return True")],
    "revoked": [Edit("cluster.answers", "if request.id in intent.revoked:", "if False:")],
    "unheard-replicas": [
        Edit("cluster.wal_evidence", "return unheard if len(unheard) >= synchronous else []", "return []")
    ],
    "owes-promotion": [Edit("member.loop", "is_short_of_its_timeline or ", "")],
}


def apply(name):
    assert not any(module.startswith("agent.") for module in sys.modules), "the agent has been imported already"
    sys.meta_path.insert(0, _Finder(SABOTAGES[name]))


class _Finder:
    def __init__(self, edits):
        self._edits = edits

    def find_spec(self, name, path, target=None):
        if not (edits := [edit for edit in self._edits if f"agent.{edit.module}" == name]):
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin, edits)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name, path, edits):
        super().__init__(name, path)
        self._edits = edits

    def get_code(self, name):
        source = self.get_source(name)
        for edit in self._edits:
            assert source.count(edit.old) == 1, f"{self.path} does not have {edit.old!r} once; update sabotage.py"
            source = source.replace(edit.old, edit.new)
        return compile(source, self.path, "exec")
