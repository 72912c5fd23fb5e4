"""Opens the API's port, and refuses to expose it to a network without access control."""

import ipaddress
import logging
import os
import ssl
from contextlib import suppress
from pathlib import Path

import grpc

from tunerd_proto.v1 import Problem
from tunerd_server.settings import Settings
from tunerd_trainer.problems import ProblemError, refusal

log = logging.getLogger(__name__)


def bind(server: grpc.aio.Server, settings: Settings) -> str:
    """Returns the address, with the port that was chosen."""
    address = settings.listen
    host = "" if address.startswith("unix:") else split_address(address, "--listen")[0]
    credentials = _tls(settings)
    if host and not _is_loopback(host):
        _require_access_control(settings)
    umask = os.umask(0o077) if settings.admits_only_its_user else None  # For a unix socket's file.
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError as error:
        raise cannot_listen(address, "--listen") from error
    finally:
        if umask is not None:
            os.umask(umask)
    return f"{host}:{port}" if host else address


def split_address(address: str, flag: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise refusal("BAD_ADDRESS", f"{address!r} is not HOST:PORT.", "For example: 127.0.0.1:50051", field=flag)
    return host, int(port)


def cannot_listen(address: str, flag: str) -> ProblemError:
    fix = "Choose another address."
    return refusal("BAD_ADDRESS", f"{address} is in use, or is not an address of this machine.", fix, field=flag)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _require_access_control(settings: Settings) -> None:
    exposure, problems = f"{settings.listen} can be reached from other machines", []
    if settings.admits_only_its_user:
        fix = "Give --token-file or --tls-client-ca; or --no-auth, if something else restricts access."
        problems.append(Problem(code="UNLOCKED", reason=f"{exposure}, and no caller is authenticated.", fix=fix))
    if not settings.allow_path:
        fix = "Give --allow-path for the models and data; /, s3://, gs:// and hf://datasets each allow all of a kind."
        problems.append(Problem(code="UNLOCKED", reason=f"{exposure}, and a spec could name any file.", fix=fix))
    if problems:
        raise ProblemError(problems)
    if not settings.tls_cert:
        log.warning("%s, and without --tls-cert its tokens and data are sent unencrypted.", exposure)


def _tls(settings: Settings) -> grpc.ServerCredentials | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise refusal("BAD_TLS", "TLS needs both --tls-cert and --tls-key.")
    try:
        current = _read_certificates(cert, key, client_ca)
    except OSError as error:
        names = ", ".join(str(path) for path in (cert, key, client_ca) if path)
        fix = "Give PEM files, and a key that has no passphrase and belongs to the certificate."
        raise refusal("BAD_TLS", f"{names} cannot be used: {error.strerror}.", fix) from error

    def renewed() -> grpc.ServerCertificateConfiguration:
        """Called for each new connection. While the files are only partly replaced, the old certificate is used."""
        nonlocal current
        with suppress(OSError):
            current = _read_certificates(cert, key, client_ca)
        return current

    return grpc.dynamic_ssl_server_credentials(current, renewed, bool(client_ca))


def _read_certificates(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCertificateConfiguration:
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # gRPC would not say what is wrong with the files.
    trial.load_cert_chain(cert, key, password="")
    if client_ca:
        trial.load_verify_locations(client_ca)
    pair = (key.read_bytes(), cert.read_bytes())
    return grpc.ssl_server_certificate_configuration([pair], client_ca.read_bytes() if client_ca else None)
