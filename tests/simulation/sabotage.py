"""Switches one safety rule off, to show that seeds find the fault that it prevents.

The agent's source is edited as it is imported, so this must come before any import of the agent. `sabotage.json` has
seeds that catch each; `python -m tests.simulation --find-catches` finds them anew.
"""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

from tests.simulation.command import FIRST_FAST_SEED, simulate

CATCHES = Path(__file__).with_name("sabotage.json")
_SEEDS_SEARCHED = 400
_NO_CATCH = ("the cluster", "a healthy quorum", "the simulator", "no internal error")
"""A stall or a crash would not show that the rule keeps anything safe."""


@dataclass(frozen=True)
class Sabotage:
    module: str
    old: str
    new: str
    matters_in: Callable = lambda shape: True
    """The search skips other shapes of cluster."""
    also: "Sabotage | None" = None
    """Where the rule has a second half."""


def _lease(shape):
    return shape.control_plane == "kubernetes"


def _synchronous(shape):
    return shape.synchronous > 0


def _quorum(shape):
    return _lease(shape) and 0 < shape.synchronous < len(shape.members) - 1


SABOTAGES = {
    "promise-outlives-restart": Sabotage(
        "rules.votes", "(Promise(now + lease_duration),)", "()", lambda shape: _lease(shape) and len(shape.members) > 2
    ),
    "promise-is-kept": Sabotage("rules.votes", "[now + request.seconds, ", "[now, ", _lease),
    "lost-reply-to-lease-write": Sabotage("rules.votes", " or (lease and lease.may_become_mine)", "", _lease),
    "namesake": Sabotage("rules.lease", "observed.record.lock_id != lock_id", "False", _lease),
    "lease-is-waited-out": Sabotage(
        "rules.lease", "since + observed.duration,", "since + observed.duration / 2,", _lease
    ),
    "every-member-promises": Sabotage(
        "rules.lease", "return {*record.members, *maybe_recorded} - {name}", "return set()", _lease
    ),
    "watchdog": Sabotage("member.permit", "if is_needed and self.timings else None", "if False else None", _lease),
    "quorum": Sabotage("rules.successor", "if len(names) < needed:", "if False:", _quorum),
    "maximum-lag": Sabotage(
        "rules.successor", "if is_behind:", "if False:", lambda shape: _lease(shape) and not shape.synchronous
    ),
    "silent-member-may-lead": Sabotage(
        "rules.successor",
        "if terms.uses_lease or claimed or not has_last_primary:",
        "if False:",
        lambda s: not _lease(s),
    ),
    "lost-wal": Sabotage("rules.wal", "if furthest <= end_of(me):", "if True:"),
    "timeline-reservation": Sabotage(
        "rules.successor",
        "max(reserved_in_lease, *reserved, ",
        "max(0, ",
        lambda shape: len(shape.members) > 2,
        also=Sabotage("rules.votes", "if intent.reserved.timeline >= request.timeline and", "if False and"),
    ),
    "older-timeline-name": Sabotage(
        "rules.replication", "source.is_synchronous and may_be_past_fork", "False", _synchronous
    ),
    "handover-replay": Sabotage("rules.handover", "return replayed >= request.report.position", "return True"),
    "former-primary-asks": Sabotage(
        "rules.startup",
        "unreachable = {} if force else",
        "unreachable = {} if True else",
        lambda shape: shape.control_plane == "none",
    ),
    "witness": Sabotage(
        "rules.witness",
        "<= len(candidates) + 1:\n        return Proof.NONE",
        "<= len(candidates) + 1:\n        return Proof.NOT_REPLACED",
        lambda shape: shape.control_plane == "none",
    ),
    "lowered-quorum-is-recorded": Sabotage(
        "cluster.replication.membership",
        "in_force if lowered_to is None else min(in_force, lowered_to)",
        "in_force",
        lambda shape: _lease(shape) and "synchronous_mode" in shape.settings,
    ),
    "fast-quorum": Sabotage(
        "rules.fast_failover",
        "return max(len(record.members) - record.synchronous, record.synchronous + 1)",
        "return record.synchronous + 1",
        lambda shape: len(shape.members) > 2 * shape.synchronous + 1,
        also=Sabotage("rules.successor", "if len(names) < needed:", "if len(names) < needed - 1:"),
    ),
    "fast-detachment-is-stored": Sabotage("cluster.ledger", "await intents.flush(_FLUSH_SECONDS)", "pass"),
    "fast-detachment-outlasts-the-vote": Sabotage(
        "rules.replication", "if upstream and intent.refuses_primary_of(upstream.timeline):", "if False:"
    ),
    "fast-detachment-awaits-the-lease": Sabotage(
        "rules.detachment", "return Outcome.UNDECIDED", "return Outcome.HOLDER_STAYED"
    ),
}


def find_catches(names, jobs):
    """Whether each was caught, by a seed that passes with the rule in place."""
    catches = {name: seeds for name, seeds in json.loads(CATCHES.read_text()).items() if name in SABOTAGES}
    for name in names:
        first = FIRST_FAST_SEED if name.startswith("fast-") else 0
        search = "--seed", first, "--seeds", _SEEDS_SEARCHED, "--jobs", jobs, "--most-failures", 1
        failures = failures_in(simulate("--sabotage", name, "--brief", *search))
        catches[name] = [seed for seed in failures if simulate("--seed", seed).returncode == 0]
        print(
            f"{name}: {'; '.join(f'seed {seed}, {failures[seed]}' for seed in catches[name]) or 'NOT CAUGHT'}",
            flush=True,
        )
        CATCHES.write_text(json.dumps(catches, sort_keys=True).replace("], ", "],\n ") + "\n")
    return all(catches[name] for name in names)


def failures_in(finished):
    assert not finished.stderr, finished.stderr
    return {int(seed): words for seed, words in re.findall(r"(?m)^seed (\d+) FAILED: (.*)", finished.stdout)}


def counts_as_catch(invariant):
    return not invariant.startswith(_NO_CATCH)


def apply(name):
    assert not any(module.startswith("agent.") for module in sys.modules), "the agent has been imported already"
    sys.meta_path[:0] = [_Finder(part) for part in (SABOTAGES[name], SABOTAGES[name].also) if part]


class _Finder:
    def __init__(self, sabotage):
        self._sabotage = sabotage

    def find_spec(self, name, path, target=None):
        if name != f"agent.{self._sabotage.module}":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        spec.loader.sabotage = self._sabotage
        return spec


class _Loader(SourceFileLoader):
    def get_code(self, name):
        source, sabotage = self.get_source(name), self.sabotage
        assert source.count(sabotage.old) == 1, f"{self.path} does not have {sabotage.old!r} once; update sabotage.py"
        return compile(source.replace(sabotage.old, sabotage.new), self.path, "exec")
