"""`make simulate`: runs seeds, and prints the trace of the first that fails."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from contextlib import ExitStack


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--trace", action="store_true", help="print the trace of every seed")
    parser.add_argument("--brief", action="store_true", help="print no trace")
    parser.add_argument("--digests", action="store_true", help="print a digest of each trace, and of its role events")
    options = parser.parse_args()
    # The order of a set of strings depends on it, and the agent has such sets.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(0 if simulate(options) else 1)


def outcomes(options):
    from tests.simulation.seeds import families, run_family

    work = families(range(options.seed, options.seed + options.seeds))
    with ExitStack() as stack:
        jobs = min(options.jobs, len(work))
        each = stack.enter_context(multiprocessing.get_context("fork").Pool(jobs)).imap if jobs > 1 else map
        for family in each(run_family, work):
            yield from family


def simulate(options):
    failures, cpu, simulated = Counter(), 0, 0
    for outcome in outcomes(options):
        cpu, simulated = cpu + outcome.cpu_seconds, simulated + outcome.simulated_seconds
        if options.trace or (outcome.failure and not failures and not options.brief):
            print(outcome.trace)
        if options.digests:
            print(f"seed {outcome.seed}: trace {outcome.digests[0]} roles {outcome.digests[1]}")
        if outcome.failure:
            print(f"seed {outcome.seed} FAILED: {outcome.failure}", flush=True)
            failures[outcome.invariant] += 1
    each = f"{cpu / options.seeds:.2f} CPU s for {simulated / options.seeds:.0f} simulated s"
    print(f"{options.seeds} seeds, {failures.total()} failed; each took {each}")
    for invariant, count in failures.most_common():
        print(f"{count:6} {invariant}")
    if failures:
        print("To replay one: make simulate SEED=n SEEDS=1")
    return not failures


if __name__ == "__main__":
    main()
