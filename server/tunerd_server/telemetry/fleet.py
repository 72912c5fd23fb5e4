"""The metrics about the daemon as a whole and about its tenants. None of them names a run."""

import shutil
from collections import Counter as Tally
from collections.abc import Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tunerd_proto.v1 import CacheUsage, Machine
from tunerd_proto.version import VERSION

WAIT_BUCKETS = (1, 10, 60, 300, 900, 1800, 3600, 2 * 3600, 4 * 3600, 8 * 3600, 24 * 3600, 72 * 3600)


class FleetMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"tunerd_{name}", meaning, labels, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tunerd_{name}", meaning, labels, registry=registry)

        gauge("build_info", "Always 1, with the daemon's version.", "version").labels(VERSION).set(1)
        self.drained = gauge("drained", "1 from `tunerd drain` until it is undone.")
        self._devices = gauge("devices", "The devices on the daemon's machine.", "kind")
        self._device_seconds = counter("device_seconds", "Time on devices, summed over them.", "tenant")
        self._depth = gauge("queue_depth", "Runs waiting for a device.")
        self._tenant_depth = gauge("tenant_queue_depth", "The tenant's runs that wait for a device.", "tenant")
        meaning = "How long a run was queued, observed each time that it gets a device."
        self._wait = Histogram(
            "tunerd_queue_wait_seconds", meaning, ["tenant"], registry=registry, buckets=WAIT_BUCKETS
        )
        self._preemptions = counter("preemptions", "The tenant's runs that were paused for an urgent one.", "tenant")
        self._failures = counter("run_failures", "Runs that failed, by the code of the first cause.", "tenant", "code")
        self._free = gauge("disk_free_bytes", "Free space on the state folder's disk.")
        self._size = gauge("disk_size_bytes", "The size of the state folder's disk.")
        self._runs_bytes = gauge("runs_bytes", "The size of the tenant's runs, without extra exports.", "tenant")
        self._cache_bytes = gauge("cache_bytes", "The size of the tenant's cache, by kind of file.", "tenant", "kind")
        self._disk_limit = gauge("tenant_disk_limit_bytes", "The tenant's `max_disk`, if it has one.", "tenant")
        self._cache_limit = gauge("cache_limit_bytes", "`--cache-size`, or +Inf.")
        self._rpcs = counter("rpc_requests", "Finished RPCs.", "method", "code")
        meaning = "The time to answer an RPC, a wait or a whole stream."
        self._rpc_seconds = Histogram("tunerd_rpc_duration_seconds", meaning, ["method"], registry=registry)
        self._queued: dict[str, set[str]] = {}

    def add_tenant(self, tenant: str) -> None:
        for metric in (self._device_seconds, self._tenant_depth, self._wait, self._preemptions):
            metric.labels(tenant)  # Prometheus sees no rise in a series that begins above 0.

    def watch_disk(self, folder: Path, cache_limit: float) -> None:
        self._free.set_function(lambda: shutil.disk_usage(folder).free)
        self._size.set_function(lambda: shutil.disk_usage(folder).total)
        self._cache_limit.set(cache_limit)

    def show_machine(self, machine: Machine) -> None:
        for kind, count in Tally(device.kind for device in machine.devices).items():
            self._devices.labels(kind).set(count)

    def show_disk_use(self, usages: Mapping[str, CacheUsage]) -> None:
        for tenant, usage in usages.items():
            sizes = {part.kind: part.size_bytes for part in usage.parts}
            self._cache_bytes.remove_by_labels({"tenant": tenant})
            for kind, size in sizes.items():
                self._cache_bytes.labels(tenant, kind).set(size)
            self._runs_bytes.labels(tenant).set(usage.tenants[0].runs_bytes)
            if usage.tenants[0].HasField("limit_bytes"):
                self._disk_limit.labels(tenant).set(usage.tenants[0].limit_bytes)

    def show_queued(self, tenant: str, run_id: str, is_queued: bool) -> None:
        queued = self._queued.setdefault(tenant, set())
        (queued.add if is_queued else queued.discard)(run_id)
        self._tenant_depth.labels(tenant).set(len(queued))
        self._depth.set(sum(map(len, self._queued.values())))

    def observe_use(self, tenant: str, device_seconds: float) -> None:
        self._device_seconds.labels(tenant).inc(device_seconds)

    def observe_wait(self, tenant: str, seconds: float) -> None:
        self._wait.labels(tenant).observe(seconds)

    def observe_preemption(self, tenant: str) -> None:
        self._preemptions.labels(tenant).inc()

    def observe_failure(self, tenant: str, code: str) -> None:
        self._failures.labels(tenant, code).inc()

    def observe_rpc(self, method: str, code: str, seconds: float) -> None:
        self._rpcs.labels(method, code).inc()
        self._rpc_seconds.labels(method).observe(seconds)
