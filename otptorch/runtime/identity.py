"""The certificates by which agents know their controller."""

import os
import ssl
from datetime import UTC, datetime, timedelta

from otptorch.native import linux


def new_certificate() -> tuple[str, bytes]:
    """A new certificate and its private key, both in PEM."""
    # Every agent and rank imports this module, and only a controller needs these.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=otptorch")
    now = datetime.now(UTC)
    pem = serialization.Encoding.PEM
    # The certificate is valid this far into the past too, so that a host's wrong clock does no harm.
    span = timedelta(days=3650)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - span, now + span
    )
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.decode(), secret


def presenting(certificate: str, key: bytes) -> ssl.SSLContext:
    """A TLS context for the controller. Making it writes the key to no disk."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    # `ssl` takes a key only by its path, so it gets the path of a file that is only in memory.
    with os.fdopen(linux.memfd_create(b"otptorch-key"), "wb", buffering=0) as file:
        file.write(certificate.encode() + key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def new_identity() -> tuple[str, ssl.SSLContext]:
    """A new certificate, and a context that holds its key. The key never touches a disk."""
    certificate, key = new_certificate()
    return certificate, presenting(certificate, key)
