"""The secret that node 0 and the other nodes prove to each other. It never crosses the network."""

import hmac
import os
import secrets
from pathlib import Path

from tunerd_server.tenants.tenant import read_secret
from tunerd_trainer.core.files import writing
from tunerd_trainer.problems import refusal

CHALLENGE_BYTES, MIN_SECRET_LENGTH = 32, 16


def new_challenge() -> bytes:
    return secrets.token_bytes(CHALLENGE_BYTES)


def proof(secret: bytes, rank: int, challenges: bytes) -> bytes:
    """`rank` is the prover's, so that one side's proof cannot be sent back as the other's."""
    return hmac.digest(secret, b"%d:%b" % (rank, challenges), "sha256")


def create_secret(path: Path) -> None:
    """For node 0. The other nodes find the file, since they share the folder of runs."""
    if not path.exists():
        with writing(path) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(secrets.token_hex(32).encode())


def read_node_secret(path: Path) -> bytes:
    if len(secret := read_secret(path)) < MIN_SECRET_LENGTH:
        reason = f"The nodes' secret in {path} has fewer than {MIN_SECRET_LENGTH} characters."
        raise refusal("BAD_TOKEN_FILE", reason, "Make one with: openssl rand -hex 32")
    return secret.encode()
