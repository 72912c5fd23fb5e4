"""What one tenant may use."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from tunerd_proto.names import ADMIN
from tunerd_server.tenants.retention import Retention
from tunerd_trainer.problems import refusal


@dataclass(frozen=True)
class Tenant:
    """The defaults are the admin's. The fields are the keys of the --tenants file, which docs/teams.md describes."""

    name: str = ADMIN
    token_file: Path | None = None
    read_token_file: Path | None = None
    allow_paths: tuple[str, ...] = ()
    hub_token_file: Path | None = None
    aws_credentials_file: Path | None = None
    s3_endpoint: str = ""
    gcs_credentials_file: Path | None = None
    wandb_key_file: Path | None = None
    max_devices: float = math.inf
    max_queue: float = math.inf
    max_disk: float = math.inf
    max_run_time: float = math.inf
    max_priority: float = math.inf
    may_preempt: bool = False  # Other tenants' runs. Any tenant may pre-empt its own.
    retention: Retention = field(default_factory=Retention)

    @property
    def is_admin(self) -> bool:
        return self.name == ADMIN

    @property
    def is_removed(self) -> bool:
        """True for a tenant that has runs in the state folder, but is no longer in the file."""
        return not self.is_admin and not self.token_file

    @property
    def secret_files(self) -> list[Path]:
        tokens = (self.token_file, self.read_token_file)
        accounts = (self.hub_token_file, self.aws_credentials_file, self.gcs_credentials_file, self.wandb_key_file)
        return [path for path in (*tokens, *accounts) if path]


def read_secret(path: Path | str) -> str:
    try:
        return Path(path).read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        why = why_unreadable(error)
        raise refusal(
            "BAD_TOKEN_FILE", f"{path} cannot be read: {why}.", "Have the daemon's admin restore it."
        ) from None


def why_unreadable(error: OSError | ValueError) -> str | None:
    """For a file with a secret. A decoding error's own text would quote its bytes."""
    return error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
