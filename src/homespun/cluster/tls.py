"""TLS 1.3 between machines that share a code.

Every machine derives the same Ed25519 key from the code, presents a certificate for that key, and trusts no other
certificate. So the ordinary handshake proves to each side that the other has the code. Session keys are made afresh
for each connection, so a capture cannot be replayed, nor read by someone who learns the code later.
"""

import functools
import secrets
import ssl
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from homespun.cluster.code import Code


class Contexts(NamedTuple):
    client: ssl.SSLContext
    server: ssl.SSLContext


@functools.lru_cache(maxsize=8)
def tls_contexts(code: Code, purpose: str = "gateway") -> Contexts:
    """Each `purpose` has a key of its own, so a connection that was made for one cannot be passed off as another's.

    The derivation must never change: two versions that derived different keys could not tell each other so.
    """
    derivation = HKDF(hashes.SHA256(), length=32, salt=b"homespun", info=purpose.encode())
    key = Ed25519PrivateKey.from_private_bytes(derivation.derive(code.key_material()))
    certificate = _certificate(key)

    # `ssl` loads a key from a file only, so the file is encrypted with a password that never leaves memory.
    password = secrets.token_hex(32).encode()
    encrypted_key = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
    )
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


def _certificate(key: Ed25519PrivateKey) -> bytes:
    """Anyone who connects is shown this, so it says nothing. It is the same everywhere, and valid by any clock."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "-")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),  # RFC 5280's date for "never".
    )
    return builder.sign(key, algorithm=None).public_bytes(serialization.Encoding.PEM)
