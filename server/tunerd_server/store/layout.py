"""Where the daemon keeps what in its state folder."""

from dataclasses import dataclass
from pathlib import Path

from tunerd_proto.names import ADMIN, TENANT_NAME
from tunerd_trainer.data.cache_use import TENANT_PREFIX


@dataclass(frozen=True)
class StateFolder:
    """Every tenant's runs and cache are below `runs` and `cache`, so that only those two need to be shared by nodes."""

    root: Path

    @property
    def lock(self) -> Path:
        return self.root / "lock"

    @property
    def audit(self) -> Path:
        return self.root / "audit"

    @property
    def drained(self) -> Path:
        """Exists while the daemon is drained, and has the reason."""
        return self.root / "drained"

    @property
    def node_secret(self) -> Path:
        return self.runs(ADMIN) / ".node-secret"

    def database(self, tenant: str) -> Path:
        return self.root / "tunerd.db" if tenant == ADMIN else self.root / "tenants" / f"{tenant}.db"

    def runs(self, tenant: str) -> Path:
        return self._of(tenant, "runs")

    def cache(self, tenant: str) -> Path:
        return self._of(tenant, "cache")

    def stored_tenants(self) -> list[str]:
        """The tenants other than the admin that have a database."""
        return sorted(path.stem for path in self.root.glob("tenants/*.db") if TENANT_NAME.fullmatch(path.stem))

    def _of(self, tenant: str, kind: str) -> Path:
        return self.root / kind if tenant == ADMIN else self.root / kind / f"{TENANT_PREFIX}{tenant}"
