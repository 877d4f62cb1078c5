"""Reads a file that a setting names, with a limit, in case it names the wrong one."""

from pathlib import Path

from agent.wire.errors import ConfigError

_LARGEST_FILE = 4 << 20


def read_limited(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}); check the path and its mode") from None
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"{path} is over 4 MiB; check that it is the right file")
    return content
