"""All the tenants of one state folder, each with a workspace of its own, and the drain that stops them all."""

import asyncio
import math
import time
from collections.abc import Mapping

from tunerd_proto.names import ADMIN, SEPARATOR
from tunerd_server.runs.host import Host
from tunerd_server.runs.resources import Resources
from tunerd_server.runs.workspace import Workspace
from tunerd_server.store.database import Store
from tunerd_server.telemetry.metrics import MAX_ENDED_RUNS
from tunerd_server.tenants.tenant import Tenant
from tunerd_trainer.core.files import write_file
from tunerd_trainer.problems import refusal

RUNS_FOR_SHARES = 200  # After a restart, this many of a tenant's latest runs count towards its share.


class Daemon:
    def __init__(
        self, host: Host, stores: Mapping[Tenant, Store], max_queue: float = math.inf, *, pause_runs: bool = False
    ) -> None:
        """With `pause_runs`, the runs that were interrupted are paused instead of resumed."""
        self.host, self._max_queue = host, max_queue
        if host.state.drained.exists():
            self._show_drain(host.state.drained.read_text("utf-8", "replace"))
        self.workspaces = {
            tenant.name: Workspace(Resources(host, tenant, store), self._require_room)
            for tenant, store in stores.items()
        }
        self._recall_recent_runs()
        for workspace in self.workspaces.values():
            host.metrics.fleet.add_tenant(name := workspace.tenant.name)
            if workspace.tenant.is_removed:
                host.devices.suspend(name, f"Tenant {name} is not in the daemon's --tenants file.")
            workspace.start(pause_runs=pause_runs)

    async def stop(self, deadline_seconds: float) -> None:
        self.host.close()
        await asyncio.gather(*(workspace.stop(deadline_seconds) for workspace in self.workspaces.values()))

    def visible_to(self, tenant: str) -> list[Workspace]:
        return list(self.workspaces.values()) if tenant == ADMIN else [self.workspaces[tenant]]

    def locate(self, name: str, tenant: str) -> tuple[Workspace, str]:
        """The workspace in which `tenant` looks for a run or an operation of this name, and the id to look for.

        Another tenant's `TENANT:ID` is looked for whole among the caller's own, and so is simply not found.
        """
        owner, separator, own_id = name.partition(SEPARATOR)
        if separator and own_id and owner in self.workspaces and tenant in (ADMIN, owner):
            return self.workspaces[owner], own_id
        return self.workspaces[tenant], name

    async def drain(self, reason: str) -> None:
        """Returns once no device is in use."""
        self._show_drain(reason)
        write_file(self.host.state.drained, reason.encode())
        await self.host.devices.until_drained()
        if not self.host.devices.is_drained:
            raise refusal("WRONG_STATE", "The drain was undone before every run had stopped.")

    def undo_drain(self) -> None:
        self.host.state.drained.unlink(missing_ok=True)
        self.host.devices.drain("")
        self.host.metrics.fleet.drained.set(0)

    def _show_drain(self, reason: str) -> None:
        why = f" ({reason})" if reason else ""
        self.host.devices.drain(f"The daemon is drained{why}, until its admin runs `tunerd drain --undo`.")
        self.host.metrics.fleet.drained.set(1)

    def _require_room(self) -> None:
        if sum(workspace.count_unended() for workspace in self.workspaces.values()) >= self._max_queue:
            reason = f"The daemon has {self._max_queue:,} runs that have not ended, which is its limit."
            raise refusal("QUEUE_FULL", reason, "Wait, cancel a run, or raise the daemon's --max-queue.")

    def _recall_recent_runs(self) -> None:
        """Restores what is kept only in memory: the tenants' shares, and the series of the runs that ended last."""
        ended = []
        for name, workspace in self.workspaces.items():
            for _, record in workspace.store.runs(limit=RUNS_FOR_SHARES):
                run = record.run
                size, age = 1 if run.spec.device == "cpu" else run.spec.processes, time.time() - run.state_time.seconds
                self.host.devices.shares.add(name, run.run_seconds * size, 0 if run.device else age)
            ended += [(end, run_id, name) for run_id, end in workspace.store.ended_runs()[:MAX_ENDED_RUNS]]
        for _, run_id, name in sorted(ended)[-MAX_ENDED_RUNS:]:
            self.host.metrics.show(self.workspaces[name].supervisor(run_id).run)
