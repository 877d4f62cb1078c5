"""`make simulate`: runs seeds, and prints the trace of the first that fails."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from contextlib import ExitStack

from tests.simulation import sabotage


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--trace", action="store_true", help="print the trace of every seed")
    parser.add_argument("--brief", action="store_true", help="print no trace")
    parser.add_argument("--digests", action="store_true", help="print a digest of each trace, and of its role events")
    parser.add_argument("--stats", action="store_true", help="print how many seeds had each fault, check and excuse")
    parser.add_argument("--most-failures", type=int, metavar="N", help="stop at the Nth")
    parser.add_argument("--sabotage", choices=sabotage.SABOTAGES, metavar="RULE", help="switch that safety rule off")
    parser.add_argument("--find-catches", nargs="*", metavar="RULE", help="pin seeds that catch these, or all")
    options = parser.parse_args()
    if options.find_catches is not None:
        sys.exit(0 if sabotage.find_catches(options.find_catches or list(sabotage.SABOTAGES), options.jobs) else 1)
    # The order of a set of strings depends on it, and the agent has such sets.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    if options.sabotage:
        sabotage.apply(options.sabotage)
    sys.exit(0 if simulate(options) else 1)


def outcomes(options):
    from tests.simulation.seeds import families, run_family, shape_of

    work = families(range(options.seed, options.seed + options.seeds))
    if options.sabotage and options.seeds > 1:
        work = [family for family in work if sabotage.SABOTAGES[options.sabotage].matters_in(shape_of(family))]
    with ExitStack() as stack:
        each = map
        if len(work) > 1:
            # A process grows with each family, and every seed forks it.
            pool = multiprocessing.get_context("fork").Pool(min(options.jobs, len(work)), maxtasksperchild=20)
            each = stack.enter_context(pool).imap
        for family in each(run_family, work):
            yield from family


def simulate(options):
    failures, seeds_with, cpu, simulated = Counter(), Counter(), 0, 0
    for count, outcome in enumerate(outcomes(options), 1):  # noqa: B007
        cpu, simulated = cpu + outcome.cpu_seconds, simulated + outcome.simulated_seconds
        seeds_with.update(outcome.counts.keys())
        if options.trace or (outcome.failure and not failures and not options.brief):
            print(outcome.trace)
        if options.digests:
            print(f"seed {outcome.seed}: trace {outcome.digests[0]} roles {outcome.digests[1]}")
        if outcome.failure and (not options.sabotage or sabotage.counts_as_catch(outcome.invariant)):
            print(f"seed {outcome.seed} FAILED: {outcome.failure}", flush=True)
            failures[outcome.invariant] += 1
            if failures.total() == options.most_failures:
                break
    for (group, what), number in sorted(seeds_with.items()) if options.stats else ():
        print(f"{number:6} {group}: {what}")
    each = f"{cpu / count:.2f} CPU s for {simulated / count:.0f} simulated s"
    print(f"{count} seeds, {failures.total()} failed; each took {each}")
    for invariant, count in failures.most_common():
        print(f"{count:6} {invariant}")
    if failures:
        print("To replay one: make simulate SEED=n SEEDS=1")
    return not failures


if __name__ == "__main__":
    main()
