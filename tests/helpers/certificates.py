"""Creates TLS certificates for tests."""

from datetime import datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def issue_certificate(directory, name, issuer=None, days=1, has_key_usage=True, ip=None):
    """Write NAME.crt and NAME.key, and return (subject, key). Without `issuer`, it is a self-signed CA."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, signing_key = issuer or (subject, key)
    now = datetime.now()
    builder = x509.CertificateBuilder(
        signer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(9),
        now + timedelta(days),
    )
    for extension in (
        x509.BasicConstraints(issuer is None, None),
        x509.KeyUsage(True, False, False, False, False, issuer is None, False, False, False),
        x509.SubjectAlternativeName([x509.IPAddress(ip_address(ip)) if ip else x509.DNSName("localhost")]),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()),
    ):
        if has_key_usage or not isinstance(extension, x509.KeyUsage):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    pem = serialization.Encoding.PEM
    (directory / f"{name}.crt").write_bytes(builder.sign(signing_key, hashes.SHA256()).public_bytes(pem))
    (directory / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return subject, key
