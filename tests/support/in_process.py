"""A daemon in the test's own process and event loop, with no gRPC in between."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

from tunerd_proto.internal import Job, Result
from tunerd_proto.v1 import Device, Machine
from tunerd_server.api.callers import Caller
from tunerd_server.api.service import Service
from tunerd_server.jobs.launcher import Launcher
from tunerd_server.runs.cache_manager import CacheManager
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.host import Host
from tunerd_server.store.database import Store
from tunerd_server.store.layout import StateFolder
from tunerd_server.telemetry.audit import AuditTrail
from tunerd_server.telemetry.metrics import Metrics
from tunerd_server.telemetry.redaction import Redactor
from tunerd_server.tenants.tenant import Tenant
from tunerd_trainer.problems import refusal

ADMIN = Caller()


def boot(folder, launcher, *tenants):
    """Returns the daemon and its service. Call it in a running loop."""
    state = StateFolder(folder)
    (folder / "tenants").mkdir(exist_ok=True)
    host = Host(state, launcher, Metrics(), AuditTrail(state.audit, Redactor({})))
    daemon = Daemon(host, {tenant: Store(state.database(tenant.name)) for tenant in (Tenant(), *tenants)})
    return daemon, Service(daemon, CacheManager(daemon))


class PretendGpus(Launcher):
    """Tells the daemon that it has GPUs. The jobs are real, and run on the CPU."""

    def __init__(self, launcher, count, has_room):
        self._launcher, self._count, self._has_room = launcher, count, has_room
        self.encodings, self.stall_seconds = [], launcher.stall_seconds

    @asynccontextmanager
    async def launch(self, log):
        async with self._launcher.launch(log) as process:
            process.send = partial(self._send, process, process.send)
            yield process

    def _send(self, process, send, message):
        if isinstance(message, Job):
            if message.describe:
                devices = [Device(id=f"cuda:{index}", kind="cuda", memory_bytes=2**30) for index in range(self._count)]
                process.result = lambda on_event: asyncio.sleep(
                    0, Result(machine=Machine(devices=devices, libraries={"torch": ""}))
                )
            if message.HasField("encode"):
                self.encodings.append(message.device + (" shared" if message.reserved_bytes else ""))
            if message.reserved_bytes and not self._has_room:
                raise refusal("NO_ROOM", "The card is full.")
            if not message.HasField("dry_run"):  # That touches no device.
                message.device = message.recipe.spec.device = "cpu"
            for user in (user for owner in message.prune.owners for user in owner.users):
                user.recipe.spec.device = "cpu"
            if message.HasField("launch"):
                message.launch.devices[:] = ["cpu"] * len(message.launch.devices)
        send(message)
