"""The resources that all the runs of one tenant share."""

import asyncio

from tunerd_server.runs.access import Access
from tunerd_server.runs.disk_use import DiskUse
from tunerd_server.runs.handshake import Handshake
from tunerd_server.runs.host import Host
from tunerd_server.store.database import Store
from tunerd_server.tenants.tenant import Tenant


class Resources:
    def __init__(self, host: Host, tenant: Tenant, store: Store) -> None:
        self.host, self.tenant, self.store = host, tenant, store
        self.runs_dir, self.cache_dir = host.state.runs(tenant.name), host.state.cache(tenant.name)
        self.access = Access(tenant, self.cache_dir)
        self.handshake, self.disk = Handshake(host, self.access), DiskUse(host, tenant, store)
        self.pinning: dict[str, asyncio.Event] = {}  # The models that queued runs are downloading or hashing.
        self.retention_changed = asyncio.Event()
