"""Runs the real agent with one function tampered with, so that a fault falls at an exact point.

TEST_SABOTAGE is `ACTION MODULE FUNCTION [ARGUMENT]`, several joined by `;`. The actions: `die-before` and
`die-after` send SIGKILL, `freeze-before` sends SIGSTOP, `skip` makes the function do nothing, and `stall-while` makes
it block for as long as the file named by the argument exists.
"""

import importlib
import inspect
import os
import signal
import sys
import time

from agent.__main__ import main


def sabotage(member, *orders):
    """The orders apply to each start of the member until `restore` is called."""
    member.program = [sys.executable, "-m", "tests.harness.sabotage"]
    member.env["TEST_SABOTAGE"] = ";".join(orders)
    return member


def restore(member):
    member.env["TEST_SABOTAGE"] = ""
    return member


def _tamper(action, module, name, argument=None):
    *owners, attribute = name.split(".")
    owner = importlib.import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    original = getattr(owner, attribute)

    def strike(moment, arguments):
        while action == "stall-while" and os.path.exists(argument):
            time.sleep(0.01)
        if action.endswith(moment) and (argument is None or argument in arguments):
            os.kill(os.getpid(), signal.SIGSTOP if action.startswith("freeze") else signal.SIGKILL)

    def plain(*arguments, **options):
        strike("before", arguments)
        result = None if action == "skip" else original(*arguments, **options)
        strike("after", arguments)
        return result

    async def awaited(*arguments, **options):
        strike("before", arguments)
        result = None if action == "skip" else await original(*arguments, **options)
        strike("after", arguments)
        return result

    setattr(owner, attribute, awaited if inspect.iscoroutinefunction(original) else plain)


if __name__ == "__main__":
    for order in filter(None, os.environ["TEST_SABOTAGE"].split(";")):
        _tamper(*order.split(maxsplit=3))
    main()
