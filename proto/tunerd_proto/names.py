"""The names of tenants, runs and operations."""

import re

from tunerd_proto.v1 import Run

ADMIN = "admin"  # The tenant of --token-file, and of every run on a daemon without --tenants.
DAEMON = "tunerd"  # Who acts when no caller does.
SEPARATOR = ":"
# All of these become the names of folders.
ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
TENANT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")


def qualified(tenant: str, own_id: str) -> str:
    """The name that means the same to the tenant and to the admin."""
    return own_id if tenant in ("", ADMIN) else f"{tenant}{SEPARATOR}{own_id}"


def is_admin(principal: str) -> bool:
    return principal.partition("/")[0] == ADMIN


def full_id(run: Run) -> str:
    """For a run as the daemon stores it. Logs, metrics and suggested commands use this name."""
    return qualified(run.tenant, run.id)
