"""What all the tenants of one daemon share."""

import asyncio
from pathlib import Path

from tunerd_proto.internal import Job
from tunerd_proto.v1 import Machine
from tunerd_server.jobs.devices import DevicePool
from tunerd_server.jobs.launcher import Launcher
from tunerd_server.nodes.cluster import ONE_MACHINE, Cluster
from tunerd_server.nodes.registry import NodeRegistry
from tunerd_server.runs.cache_room import CacheRoom
from tunerd_server.store.layout import StateFolder
from tunerd_server.telemetry.audit import AuditTrail
from tunerd_server.telemetry.metrics import Metrics


class Host:
    def __init__(
        self,
        state: StateFolder,
        launcher: Launcher,
        metrics: Metrics,
        audit: AuditTrail,
        cluster: Cluster = ONE_MACHINE,
        node_secret_file: Path | None = None,
    ) -> None:
        self.state, self.launcher, self.metrics, self.audit = state, launcher, metrics, audit
        self.devices = DevicePool(metrics.fleet.observe_use)
        self.node_registry = NodeRegistry(cluster, node_secret_file or state.node_secret)
        self.disk_use_changed = asyncio.Event()
        self.prompt_encoding = asyncio.Lock()  # Each such job maps the text encoders, about 10 GB, into host memory.
        self.fetching = asyncio.Semaphore(4)  # Otherwise a long queue would start all its downloads at once.
        self.probing, self.dry_running = asyncio.Lock(), asyncio.Semaphore(2)
        self.listing, self.inspecting = asyncio.Semaphore(4), asyncio.Semaphore(2)
        self.pruning, self.cache_room = asyncio.Lock(), CacheRoom()
        self._describing = asyncio.create_task(self._describe(cluster))

    async def machine(self) -> Machine:
        return await asyncio.shield(self._describing)

    def close(self) -> None:
        self._describing.cancel()

    async def _describe(self, cluster: Cluster) -> Machine:
        machine = (await self.launcher.run(Job(describe=True))).machine
        machine.nodes, machine.processes_per_node = cluster.nodes, cluster.processes_per_node
        self.devices.add(machine)
        self.metrics.fleet.show_machine(machine)
        return machine
