"""The member's certificate, which may be replaced while it runs."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from agent.settings.model import Settings, variable_name
from agent.settings.small_files import read_limited
from agent.system.trust import verifying_context
from agent.wire.errors import ConfigError


def client_context(settings: Settings) -> ssl.SSLContext | None:
    """Checks members by name, against PGPOD_TLS_CA or else the system's authorities. None without TLS."""
    if not settings.tls_cert and not settings.tls_ca:
        return None
    try:
        return verifying_context(settings.tls_ca)
    except OSError as error:
        raise ConfigError(
            f"PGPOD_TLS_CA is {str(settings.tls_ca)!r}, which cannot be used ({error.strerror}); give a PEM certificate"
        ) from None


@dataclass(frozen=True)
class Pems:
    cert: bytes
    key: bytes
    ca: bytes | None


class Certificates:
    """Holds the last set of files that belonged together. Raises `ConfigError` for one that does not."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.pems: Pems | None = None
        self.client: ssl.SSLContext | None = None
        self.server: ssl.SSLContext | None = None
        self._current: ssl.SSLContext | None = None
        if self.refresh() and self._current:
            self.server = self._current
            # A listening socket keeps its first context, so each handshake is passed to the current one.
            self.server.sni_callback = lambda socket, *_: setattr(socket, "context", self._current)

    def refresh(self) -> bool:
        """Loads the files again if they have changed, and returns whether they had."""
        cert, key = self._settings.tls_cert, self._settings.tls_key
        if not cert or not key or (pems := self._read()) == self.pems:
            return False
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            server.load_cert_chain(cert, key, password="")
        except OSError:
            raise ConfigError(
                f"PGPOD_TLS_CERT is {str(cert)!r} and PGPOD_TLS_KEY is {str(key)!r}, which are not a pair; "
                "give a PEM certificate and its key, with no passphrase"
            ) from None
        client = client_context(self._settings)
        if self._read() != pems:
            return self.refresh()
        self.pems, self.client, self._current = pems, client, server
        return True

    def _read(self) -> Pems:
        return Pems(self._content("tls_cert") or b"", self._content("tls_key") or b"", self._content("tls_ca"))

    def _content(self, key: str) -> bytes | None:
        path: Path | None = getattr(self._settings, key)
        try:
            return read_limited(path) if path else None
        except ConfigError as error:
            raise ConfigError(f"{variable_name(key)}: {error}") from None
