"""The parsed flags of `tunerd serve`."""

import math
from dataclasses import dataclass
from pathlib import Path

from tunerd_server.tenants.retention import KeepRule, Retention
from tunerd_server.tenants.tenant import Tenant


@dataclass(frozen=True)
class Settings:
    state_dir: Path
    listen: str
    metrics_listen: str
    token_file: Path | None
    read_token_file: Path | None
    tenants: Path | None
    node_secret_file: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    no_auth: bool
    allow_path: tuple[str, ...]
    stop_deadline: float
    stall_timeout: float
    keep_runs: int | None
    keep_runs_for: float | None
    keep_labelled: tuple[KeepRule, ...]
    cache_size: int | None
    max_upload: int
    max_queue: int
    max_streams: int
    stop_with_stdin: bool
    pause_runs: bool

    @property
    def admits_only_its_user(self) -> bool:
        return not (self.token_file or self.read_token_file or self.tls_client_ca or self.no_auth)

    @property
    def admin(self) -> Tenant:
        count, age = (math.inf if each is None else each for each in (self.keep_runs, self.keep_runs_for))
        return Tenant(
            token_file=self.token_file,
            read_token_file=self.read_token_file,
            allow_paths=self.allow_path,
            retention=Retention(KeepRule(count, age), self.keep_labelled),
        )
