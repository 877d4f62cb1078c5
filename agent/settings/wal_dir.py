"""The three ways to name the WAL directory, of which one is an argument of initdb."""

import os
import shlex
from pathlib import Path

from agent.settings.model import Settings

_LONG_OPTION = "--waldir"
# initdb accepts any unambiguous prefix of a long option. `--wal` is ambiguous, because of --wal-segsize.
_SPELLINGS = ("--wald", "--waldi", _LONG_OPTION)


def split_initdb_arguments(text: str) -> tuple[list[str], str | None]:
    """The other arguments, and the WAL directory if one is named."""
    others, wal_dir = [], None
    words = iter(shlex.split(text))
    for word in words:
        option, equals, value = word.partition("=")
        if option in _SPELLINGS:
            wal_dir = value if equals else next(words, "")
        elif word.startswith("-X"):
            wal_dir = word[2:] or next(words, "")
        else:
            others.append(word)
    return others, wal_dir


def named_wal_dirs(settings: Settings) -> dict[str, Path]:
    """The WAL directory, under each name that it was given by."""
    in_arguments = split_initdb_arguments(settings.postgres_initdb_args)[1]
    named = {
        "PGPOD_WAL_DIR": settings.wal_dir,
        "POSTGRES_INITDB_WALDIR": settings.postgres_initdb_waldir,
        "--waldir in POSTGRES_INITDB_ARGS": None if in_arguments is None else Path(os.path.normpath(in_arguments)),
    }
    return {name: path for name, path in named.items() if path}
