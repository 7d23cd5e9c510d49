"""The managed broker's self-signed certificate, which invites pin."""

import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedge.errors import FedgeError
from fedge.storage import sync_descriptor

# The private key and the certificate share one file, so that they are created atomically.
IDENTITY_FILE = "identity.pem"


def load_or_create_certificate(directory: Path) -> str:
    """Return the PEM certificate in `directory`, creating it if necessary.

    Raise `FedgeError` if the existing file is corrupt.
    """
    path = directory / IDENTITY_FILE
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory) as temporary_file:  # Only its owner can read it.
            temporary_file.write(_generate_identity())
            temporary_file.flush()
            sync_descriptor(temporary_file.fileno())
            with suppress(FileExistsError):  # A concurrent `serve` or `invite` created it first.
                path.hardlink_to(temporary_file.name)
    try:
        return x509.load_pem_x509_certificate(path.read_bytes()).public_bytes(Encoding.PEM).decode()
    except ValueError:
        raise FedgeError(
            f"{path} is damaged. Restore it, or delete it and invite every device again."
        ) from None


def _generate_identity() -> bytes:
    """Return a new private key and its self-signed certificate, both as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedge broker")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),  # In RFC 5280, this means no expiry.
    ).sign(key, hashes.SHA256())
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return key_pem + certificate.public_bytes(Encoding.PEM)
