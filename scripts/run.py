"""`make run`: one instance on loopback, with a local archive. The process becomes the agent.

python -m scripts.run [DIRECTORY]
"""

import hashlib
import http.client
import os
import secrets
import shlex
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from agent.system.account import Account
from scripts.programs import postgres_bindir
from scripts.sources import Unavailable

_CHECKOUT = Path(__file__).resolve().parent.parent
_PGPOD = Path(sys.executable).with_name("pgpod")
_HOST = "127.0.0.1"


@dataclass(frozen=True)
class Instance:
    home: Path
    bindir: Path
    port: int
    pgport: int

    @property
    def environment(self) -> dict[str, str]:
        """Drops inherited PG* and POSTGRES_* variables, which are meant for another server."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "POSTGRES_"))}
        return kept | {
            "PGDATA": str(self.home / "data"),
            "PGPORT": str(self.pgport),
            "POSTGRES_PASSWORD_FILE": str(self.home / "password"),
            "PGPOD_ARCHIVE": str(self.home / "archive"),
            "PGPOD_BINDIR": str(self.bindir),
            "PGPOD_LISTEN": f"{_HOST}:{self.port}",
            "PGPOD_NAME": "local",
            "PGPOD_PROXY": "none",
        }

    @property
    def banner(self) -> str:
        url = f"postgresql://postgres@{_HOST}:{self.pgport}/postgres?passfile={quote(str(self.home / 'pgpass'))}"
        return f"""
pgpod is ready. Ctrl-C stops it; the data stays in {self.home}

  Status   http://{_HOST}:{self.port}/pg/status
           {shlex.quote(os.path.relpath(_PGPOD))} status --address {_HOST}:{self.port}
  Connect  {shlex.quote(str(self.bindir / "psql"))} {shlex.quote(url)}
  Token    cat {shlex.quote(str(self.home / "data.pgpod" / "token"))}

"""

    def is_ready(self) -> bool:
        connection = http.client.HTTPConnection(_HOST, self.port, timeout=2)
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


def default_home() -> Path:
    """In the checkout, unless that is root's and PostgreSQL's own user cannot enter it."""
    home = _CHECKOUT / ".run"
    if Account.for_data(home / "data").first_inaccessible_directory(home):
        return Path("/var/lib/pgpod", f"run-{hashlib.sha256(os.fsencode(_CHECKOUT)).hexdigest()[:8]}")
    return home


def first_free_port(usual: int) -> int:
    for port in range(usual, usual + 1000):
        with suppress(OSError), socket.create_server((_HOST, port)):
            return port
    raise Unavailable(f"no port from {usual} to {usual + 999} is free on {_HOST}; stop what holds them")


def prepare(home: Path) -> Instance:
    version = home / "data" / "PG_VERSION"
    bindir = postgres_bindir(int(version.read_text()) if version.exists() else None)
    os.umask(0o022)
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "password").exists():
        _write_private(home / "password", secrets.token_hex(16))
    _write_private(home / "pgpass", f"{_HOST}:*:*:postgres:{(home / 'password').read_text().strip()}")
    return Instance(home, bindir, first_free_port(8000), first_free_port(5432))


def _write_private(path: Path, line: str) -> None:
    draft = path.with_suffix(".new")
    draft.touch(0o600)
    draft.write_text(line + "\n")
    draft.replace(path)


def announce_when_ready(instance: Instance) -> None:
    """Prints the banner from a forked child. This process then becomes the agent, and gets its signals directly."""
    agent = os.getpid()
    if os.fork():
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    while os.getppid() == agent:
        if instance.is_ready():
            os.write(1, os.fsencode(instance.banner))
            break
        time.sleep(0.1)
    os._exit(0)


def main(arguments: Sequence[str]) -> None:
    try:
        instance = prepare(Path(arguments[0]).expanduser().resolve() if arguments else default_home())
    except Unavailable as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error}; choose another place with: make run DATA=DIRECTORY")
    announce_when_ready(instance)
    os.execve(_PGPOD, [str(_PGPOD), "run"], instance.environment)


if __name__ == "__main__":
    main(sys.argv[1:])
