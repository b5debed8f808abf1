"""The key and the certificate that every machine derives from a code."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from homespun.cluster.code import Code


def derive_identity(code: Code, purpose: str, password: bytes) -> tuple[bytes, bytes]:
    """The certificate, and its key encrypted with `password`, both in PEM.

    The derivation must never change: two versions that derived different keys could not tell each other so.
    """
    derivation = HKDF(hashes.SHA256(), length=32, salt=b"homespun", info=purpose.encode())
    key = Ed25519PrivateKey.from_private_bytes(derivation.derive(code.key_material()))
    encrypted_key = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
    )
    return _certificate(key), encrypted_key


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
