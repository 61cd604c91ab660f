"""Mutual TLS: one private authority, and one certificate that every member shows both ways."""

import datetime
import ipaddress
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from retrace.errors import RetraceError, describe
from retrace.files import atomic_path, refuse_full_folder

# The names that a Kubernetes TLS secret uses.
AUTHORITY_FILE, KEY_FILE, CERTIFICATE_FILE = "ca.crt", "tls.key", "tls.crt"
VALID_DAYS = 825


def read_certificates(folder: Path) -> tuple[bytes, bytes, bytes]:
    """The authority, our key and our certificate."""
    try:
        authority, key, ours = (
            (folder / name).read_bytes() for name in (AUTHORITY_FILE, KEY_FILE, CERTIFICATE_FILE)
        )
    except OSError as error:
        raise RetraceError(
            f"cannot read {error.filename} ({describe(error)}); `retrace certs` makes it"
        ) from None
    return authority, key, ours


def make_certificates(folder: Path, hosts: Sequence[str]) -> None:
    """The authority's key is thrown away, so no one can ever add a member."""
    refuse_full_folder(folder)
    names = [_alternative_name(host) for host in (*hosts, "localhost", "127.0.0.1", "::1")]
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signing_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority = (
        _builder("Retrace authority", authority_key, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signing_only, critical=True)
    )
    both_ways = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    member = (
        _builder("Retrace member", key, authority_key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage(both_ways), critical=False)
    )
    pem = serialization.Encoding.PEM
    with atomic_path(folder) as scratch:
        scratch.mkdir(mode=0o700)
        for name, builder in ((AUTHORITY_FILE, authority), (CERTIFICATE_FILE, member)):
            (scratch / name).write_bytes(
                builder.sign(authority_key, hashes.SHA256()).public_bytes(pem)
            )
        (scratch / KEY_FILE).touch(mode=0o600)
        (scratch / KEY_FILE).write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )


def _builder(
    subject: str, key: ec.EllipticCurvePrivateKey, issuer_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.timezone.utc)
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Retrace authority")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # Clocks differ.
        .not_valid_after(now + datetime.timedelta(days=VALID_DAYS))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(issuer_id, critical=False)
    )


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host or not host.isascii() or set(host) & set(" /:,"):
            raise RetraceError(
                f"{host!r} is no host; give a name or address, with no port"
            ) from None
        return x509.DNSName(host)
