"""TLS 1.3 between machines that share a code.

Every machine derives the same Ed25519 key from the code, presents a certificate for that key, and trusts no other
certificate. So the ordinary handshake proves to each side that the other has the code. Session keys are made afresh
for each connection, so a capture cannot be replayed, nor read by someone who learns the code later.
"""

import functools
import secrets
import ssl
import tempfile
from pathlib import Path
from typing import NamedTuple

from homespun.cluster.code import Code


class Contexts(NamedTuple):
    client: ssl.SSLContext
    server: ssl.SSLContext


@functools.lru_cache(maxsize=8)
def tls_contexts(code: Code, purpose: str = "gateway") -> Contexts:
    """Each `purpose` has a key of its own, so a connection that was made for one cannot be passed off as another's."""
    # Imported here, since `cryptography` would add to the memory of every run and every worker.
    from homespun.cluster.certificate import derive_identity

    # `ssl` loads a key from a file only, so the file is encrypted with a password that never leaves memory.
    password = secrets.token_hex(32).encode()
    certificate, encrypted_key = derive_identity(code, purpose, password)
    contexts = Contexts(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "identity.pem")
        path.write_bytes(certificate + encrypted_key)
        for context in contexts:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname = False  # The key is the identity, wherever the machine is.
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=certificate.decode())
            context.load_cert_chain(path, password=password)
    contexts.server.num_tickets = 0  # No session can be resumed.
    return contexts
