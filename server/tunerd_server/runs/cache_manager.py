"""Keeps the caches within --cache-size and each tenant within its `max_disk`, without pruning what runs need."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tunerd_proto.names import qualified
from tunerd_proto.text import describe
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import CachePart, CacheUsage
from tunerd_server.runs.daemon import Daemon
from tunerd_server.runs.disk_use import FREE_SPACE, Measurement, measure
from tunerd_server.runs.extra_exports import GRACE_SECONDS
from tunerd_server.runs.workspace import Workspace
from tunerd_trainer.data.cache_use import encoding_bytes
from tunerd_trainer.problems import ProblemError

log = logging.getLogger(__name__)

MAX_LISTED_RUNS = 20
# Training grows a run's folder with no event to say so, and an extra export's grace period runs out unseen.
BUSY_SECONDS, IDLE_SECONDS = GRACE_SECONDS / 2, 600
METRICS_SECONDS = 10


class CacheManager:
    def __init__(self, daemon: Daemon, limit_bytes: float = math.inf) -> None:
        self._host, self._everyone, self._limit_bytes = daemon.host, list(daemon.workspaces.values()), limit_bytes
        self._has_exports_in_use = False
        self._host.cache_room.enforce(limit_bytes, self._measure_all)

    @property
    def has_limits(self) -> bool:
        return min(self._limit_bytes, *(each.tenant.max_disk for each in self._everyone)) < math.inf

    async def usage(self, workspaces: Sequence[Workspace]) -> CacheUsage:
        return self._summed(await self._measure(workspaces, find_needed=True))

    async def prune_all(self, workspaces: Sequence[Workspace]) -> CacheUsage:
        return self._summed(await self._measure(workspaces, find_needed=True, prune_to=0, spare_exports_in_use=False))

    async def keep_within_limits(self) -> None:
        """With no limit, this only measures, for the metrics."""
        changed, last_warning = self._host.disk_use_changed, ""
        with suppress(ProblemError):  # The daemon is about to stop for it.
            await self._host.machine()
        while True:
            changed.clear()
            started = time.monotonic()
            if (warning := await self._prune_to_limits()) not in ("", last_warning):
                log.warning(warning)
            last_warning, took = warning, time.monotonic() - started
            # At most half of one core for the limits, and a twentieth for the metrics alone.
            await asyncio.sleep(min(took if self.has_limits else max(20 * took, METRICS_SECONDS), IDLE_SECONDS))
            with suppress(TimeoutError):
                is_busy = self._host.devices.holders() or self._has_exports_in_use
                await asyncio.wait_for(changed.wait(), max(BUSY_SECONDS, 10 * took) if is_busy else IDLE_SECONDS)

    async def _prune_to_limits(self) -> str:
        """Returns a warning for the log, or an empty string."""
        try:
            found = await self._measure_all(self._limit_bytes)
        except (ProblemError, OSError) as error:
            return f"The cache cannot be measured or pruned: {error}"
        self._has_exports_in_use = any(extra.is_in_use for each in found.values() for extra in each.extra_exports)
        for workspace, measured in found.items():
            tenant, used = workspace.tenant, measured.runs_bytes + sum(each.size_bytes for each in measured.usage.parts)
            if tenant.max_disk < math.inf:
                why = f"Tenant {tenant.name} is over its max_disk of {format_bytes(tenant.max_disk)}. {FREE_SPACE}"
                self._host.devices.suspend(tenant.name, why if used > tenant.max_disk else "")
        if sum(each.cache_bytes for each in found.values()) <= self._limit_bytes:
            return ""
        why = " ".join(describe(warning) for each in found.values() for warning in each.usage.warnings)
        return f"The cache is over --cache-size: {why or 'everything in it is in use.'}"

    async def _measure_all(self, prune_to: float) -> dict[Workspace, Measurement]:
        with self._host.cache_room.measuring() as record:
            found = await self._measure(self._everyone, prune_to=prune_to)
            entries = sum(encoding_bytes(each.usage.parts) for each in found.values())
            record(entries, sum(each.cache_bytes for each in found.values()) - entries)
        return found

    async def _measure(
        self,
        workspaces: Sequence[Workspace],
        *,
        find_needed: bool = False,
        prune_to: float | None = None,
        spare_exports_in_use: bool = True,
    ) -> dict[Workspace, Measurement]:
        disks = [each.resources.disk for each in workspaces]
        measured = await measure(self._host, disks, find_needed=find_needed, prune_to=prune_to)
        found = dict(zip(workspaces, measured, strict=True))
        if prune_to is not None:
            await _prune_exports(found, prune_to, spare_exports_in_use)
        self._host.metrics.fleet.show_disk_use({each.tenant.name: self._summed({each: found[each]}) for each in found})
        return found

    def _summed(self, found: Mapping[Workspace, Measurement]) -> CacheUsage:
        """A tenant sees its runs under their own ids, and is not told the limit that it shares with the others."""
        total, parts, runs = CacheUsage(), dict[str, CachePart](), []
        is_for_admin = any(each.tenant.is_admin for each in found)
        for workspace, measured in found.items():
            tenant, usage = workspace.tenant, measured.usage
            exports = [
                CachePart(files=len(each.artifacts), size_bytes=each.size_bytes) for each in measured.extra_exports
            ]
            for kind, part in (*((each.kind, each) for each in usage.parts), *(("exports", each) for each in exports)):
                summed = parts.setdefault(kind, CachePart(kind=kind))
                summed.files += part.files
                summed.size_bytes += part.size_bytes
                summed.needed_bytes += part.needed_bytes
            total.removed_bytes += usage.removed_bytes
            total.warnings.extend(usage.warnings)
            limit = int(tenant.max_disk) if tenant.max_disk < math.inf else None
            total.tenants.add(
                tenant=tenant.name, runs_bytes=measured.runs_bytes, cache_bytes=measured.cache_bytes, limit_bytes=limit
            )
            runs += [(run, qualified(tenant.name, run.run_id) if is_for_admin else run.run_id) for run in usage.runs]
        total.parts.extend(sorted(parts.values(), key=lambda part: part.kind == "other"))
        runs.sort(key=lambda each: -each[0].size_bytes - each[0].needed_cache_bytes)
        for run, name in runs[:MAX_LISTED_RUNS]:
            total.runs.add(run_id=name, size_bytes=run.size_bytes, needed_cache_bytes=run.needed_cache_bytes)
        if is_for_admin and self._limit_bytes < math.inf:
            total.limit_bytes = int(self._limit_bytes)
        return total


async def _prune_exports(found: Mapping[Workspace, Measurement], target_bytes: float, spare_in_use: bool) -> None:
    """Removes extra exports, the least recently used first, while the caches or their tenant take too much."""
    extras = [(extra, workspace) for workspace, measured in found.items() for extra in measured.extra_exports]
    excess = sum(each.cache_bytes for each in found.values()) - target_bytes
    for extra, workspace in sorted(extras, key=lambda each: each[0].used):
        measured = found[workspace]
        if excess > 0 or measured.runs_bytes + measured.cache_bytes > workspace.tenant.max_disk:
            with suppress(ProblemError):  # The run has been deleted meanwhile.
                if await workspace.supervisor(extra.run_id).exports.prune(extra, spare_in_use=spare_in_use):
                    excess -= extra.size_bytes
                    measured.extra_exports.remove(extra)
                    measured.usage.removed_bytes += extra.size_bytes
