"""The resources that all the runs of one daemon share."""

import asyncio
from pathlib import Path

from tunerd_server.jobs.devices import DevicePool
from tunerd_server.jobs.launcher import Launcher
from tunerd_server.nodes.cluster import ONE_MACHINE, Cluster
from tunerd_server.nodes.registry import NodeRegistry
from tunerd_server.runs.handshake import Handshake
from tunerd_server.store.database import Store
from tunerd_server.telemetry.metrics import Metrics
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths


class Resources:
    def __init__(
        self,
        state_dir: Path,
        store: Store,
        launcher: Launcher,
        metrics: Metrics,
        allowed: AllowedPaths = ANYWHERE,
        cluster: Cluster = ONE_MACHINE,
    ) -> None:
        self.runs_dir, self.cache_dir = state_dir / "runs", state_dir / "cache"
        self.store, self.launcher, self.metrics = store, launcher, metrics
        self.devices, self.node_registry, self.allowed = DevicePool(), NodeRegistry(cluster), allowed
        self.handshake = Handshake(launcher, self.devices, self.cache_dir, allowed, cluster)
        self.cache_use_changed = asyncio.Event()
        self.prompt_encoding = asyncio.Lock()  # Each such job maps the text encoders, about 10 GB, into host memory.
        self.pinning: dict[str, asyncio.Event] = {}  # The models that queued runs are downloading or hashing.
        self.fetching = asyncio.Semaphore(4)  # Otherwise a long queue would start all its downloads at once.
