"""Measures the disk space that tenants take, and enforces a tenant's `max_disk` on its requests."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tunerd_proto.internal import CacheOwner, Job, Prune, RunRecord
from tunerd_proto.names import qualified
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import CacheUsage, run_pb2
from tunerd_server.runs.extra_exports import ExtraExport, extra_exports
from tunerd_server.runs.host import Host
from tunerd_server.store.database import Store
from tunerd_server.tenants.tenant import Tenant
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.folder import RunFolder

RUNS_PER_PAGE = 50
FREE_SPACE = "Delete a run, or have the limit raised. `tunerd cache` shows what takes the space."


@dataclass
class Measurement:
    usage: CacheUsage  # Without the extra exports.
    extra_exports: list[ExtraExport]  # The least recently used first.

    @property
    def runs_bytes(self) -> int:
        return sum(run.size_bytes for run in self.usage.runs)

    @property
    def cache_bytes(self) -> int:
        return sum(each.size_bytes for each in self.usage.parts) + sum(each.size_bytes for each in self.extra_exports)

    @property
    def kept_bytes(self) -> int:
        """What pruning cannot free. It is too low unless the measurement found out what the runs need."""
        return self.runs_bytes + sum(part.needed_bytes for part in self.usage.parts)


class DiskUse:
    def __init__(self, host: Host, tenant: Tenant, store: Store) -> None:
        self._host, self.tenant, self._store = host, tenant, store
        self._used_bytes = 0  # As last measured, with the uploads since.
        self._upload_starts: list[int] = []

    async def require_room(self, size: int, what: str) -> None:
        """Measures only if the tenant has a limit, and finds out what pruning could free only if it has to."""
        if (limit := self.tenant.max_disk) == math.inf:
            return
        for find_needed in (False, True):
            (found,) = await measure(self._host, [self], find_needed=find_needed)
            self._used_bytes = found.kept_bytes if find_needed else found.runs_bytes + found.cache_bytes
            if self._used_bytes + size <= limit:
                return
        takes = f"Tenant {self.tenant.name} takes {format_bytes(self._used_bytes)} of its {format_bytes(limit)}"
        raise refusal("DISK_LIMIT", f"{takes}, and {what} needs {format_bytes(size) if size else 'more'}.", FREE_SPACE)

    async def count_upload(self, size: int) -> None:
        if self._used_bytes + size > self.tenant.max_disk:
            await self.require_room(size, "the upload")
        self._used_bytes += size

    @contextmanager
    def uploading(self) -> Iterator[None]:
        self._upload_starts.append(started := time.time_ns())
        try:
            yield
        finally:
            # An upload may outlast its first files' grace period. The delay gives the client time to mark them again.
            delay = (time.time_ns() - started) / 1e9
            asyncio.get_running_loop().call_later(delay, self._upload_starts.remove, started)
            self._host.disk_use_changed.set()

    async def needs(self) -> tuple[CacheOwner, list[ExtraExport]]:
        """Lists what the runs need. Work that is in no journal yet is protected by `spare_after`, its start time."""
        state, name, before, extras = self._host.state, self.tenant.name, 2**62, list[ExtraExport]()
        owner = CacheOwner(cache_folder=str(state.cache(name)), runs_folder=str(state.runs(name)))
        owner.spare_after = time.time_ns()
        owner.uploading_since = min(self._upload_starts, default=owner.spare_after)
        while rows := list(self._store.runs(before, RUNS_PER_PAGE)):
            before = rows[-1][0]
            for _, record in rows:
                folder = RunFolder(state.runs(name) / record.run.id)
                self._add_needs(owner, record, folder)
                extras += extra_exports(record.run, folder, self._store)
            await asyncio.sleep(0)
        return owner, sorted(extras, key=lambda each: each.used)

    def _add_needs(self, owner: CacheOwner, record: RunRecord, folder: RunFolder) -> None:
        run, spec, pending = record.run, record.run.spec, self._store.pending_operations(record.run.id)
        unready = [each for each in pending if each.operation.state == run_pb2.OPERATION_STATE_ACCEPTED]
        models = (spec.model.path, spec.model.pipeline, spec.model.vae, spec.model.assistant_lora)
        owner.models.extend(filter(None, (*models, spec.lora.init, spec.validation.scorer)))
        for each in unready:
            owner.spare_after = min(owner.spare_after, each.operation.create_time.ToNanoseconds())
        if unready or run.state not in (run_pb2.RUN_STATE_SUCCEEDED, run_pb2.RUN_STATE_CANCELLED):
            owner.users.add(
                recipe=record.recipe,
                run_folder=str(folder.root),
                only_uploads=record.awaits_model,
                training_step=run.step if run.device else None,
                full_id=qualified(self.tenant.name, run.id),
                # If the newest checkpoint is damaged, the run goes on from the one before it.
                from_step=run.checkpoints[-2].step if run.checkpoints[1:] else record.recipe.first_step,
                coming=[dataset for each in unready for dataset in each.swap.datasets],
            )


async def measure(
    host: Host, disks: Sequence[DiskUse], *, find_needed: bool = False, prune_to: float | None = None
) -> list[Measurement]:
    """With `prune_to`, first prunes the caches to that size together, and each to its tenant's limit.

    The extra exports are left to the caller. They get only the room that the other files leave.
    """
    async with nullcontext() if prune_to is None else host.pruning:
        needs = [await disk.needs() for disk in disks]
        request = Prune(owners=[owner for owner, _ in needs], find_needed=find_needed)
        if prune_to is not None:
            request.target_bytes = int(min(prune_to, 2**62))
            for disk, owner, (_, extras) in zip(disks, request.owners, needs, strict=True):
                owner.max_bytes = int(min(disk.tenant.max_disk + sum(each.size_bytes for each in extras), 2**62))
        usages = (await host.launcher.run(Job(prune=request))).pruned.usages
    for usage, (_, extras) in zip(usages, needs, strict=True):
        runs = {run.run_id: run for run in usage.runs}
        for extra in (extra for extra in extras if extra.run_id in runs):
            runs[extra.run_id].size_bytes = max(0, runs[extra.run_id].size_bytes - extra.size_bytes)
    return [Measurement(usage, extras) for usage, (_, extras) in zip(usages, needs, strict=True)]
