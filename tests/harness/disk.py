"""Data directories made of a few plain files, and a simulated kill before any one change to them."""

import itertools
import os
from contextlib import contextmanager, suppress

import pytest

from agent.postgres.layout import Layout
from agent.system.account import Account


class Killed(BaseException):
    pass


@contextmanager
def killed_at(change):
    """Nothing reaches the disk from that change on. Yields a list that is not empty if the kill happened."""
    count, struck = itertools.count(), []

    def guard(function):
        def guarded(*arguments, **options):
            if next(count) >= change:
                struck.append(function)
                raise Killed
            return function(*arguments, **options)

        return guarded

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("rename", "replace", "symlink", "rmdir", "unlink"):
            patch.setattr(os, name, guard(getattr(os, name)))
        yield struck


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def new_layout(root, name="a"):
    (root / "state").mkdir(parents=True)
    (root / "wal/lost+found").mkdir(parents=True, exist_ok=True)
    return Layout(root / "data", root / "state", root / "run", Account(os.geteuid(), os.getegid()), root / "wal", name)
