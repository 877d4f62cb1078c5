"""How every TLS server is verified, the same on each version of Python."""

import ssl
from pathlib import Path


def verifying_context(authorities: Path | None = None) -> ssl.SSLContext:
    """Checks the chain and the name, against that PEM file or else the system's authorities. Raises `OSError`.

    From 3.13 Python also demands extensions that kubectl and libpq do not: a key usage, which a CA from plain
    `openssl req -x509` lacks, and key identifiers, which older EKS clusters lack.
    """
    context = ssl.create_default_context(cafile=authorities)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # As for kubectl, a certificate in the file is trusted even if it is not a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
