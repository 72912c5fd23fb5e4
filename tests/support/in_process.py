"""A daemon in the test's own process and event loop, with no gRPC in between."""

from tunerd_server.api.callers import Caller
from tunerd_server.api.service import Service
from tunerd_server.runs.cache_manager import CacheManager
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.host import Host
from tunerd_server.store.database import Store
from tunerd_server.store.layout import StateFolder
from tunerd_server.telemetry.audit import AuditTrail
from tunerd_server.telemetry.metrics import Metrics
from tunerd_server.telemetry.redaction import Redactor
from tunerd_server.tenants.tenant import Tenant

ADMIN = Caller()


def boot(folder, launcher, *tenants):
    """Returns the daemon and its service. Call it in a running loop."""
    state = StateFolder(folder)
    (folder / "tenants").mkdir(exist_ok=True)
    host = Host(state, launcher, Metrics(), AuditTrail(state.audit, Redactor({})))
    daemon = Daemon(host, {tenant: Store(state.database(tenant.name)) for tenant in (Tenant(), *tenants)})
    return daemon, Service(daemon, CacheManager(daemon))
