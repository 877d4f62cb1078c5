"""Reads a secret from a file."""

from pathlib import Path

from agent.wire.errors import ConfigError

_LONGEST_SECRET = 16 << 10


def read_secret_file(variable: str, path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            value = file.read(_LONGEST_SECRET).rstrip("\r\n")
    except OSError as error:
        raise ConfigError(
            f"{variable} is {str(path)!r}, which cannot be read ({error.strerror}); check the path and its mode"
        ) from None
    except UnicodeError:
        raise ConfigError(f"{variable} is {str(path)!r}, which is not text; save it as UTF-8") from None
    if not value:
        raise ConfigError(f"{variable} is {str(path)!r}, which is empty; write the secret into it")
    return value
