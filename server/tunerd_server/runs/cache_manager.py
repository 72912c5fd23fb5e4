"""The daemon's side of the cache: takes uploads, tells pruning what the runs need, and holds it to its size."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from tunerd_proto.internal import Job, Prune
from tunerd_proto.text import describe
from tunerd_proto.v1 import (
    OPERATION_STATE_ACCEPTED,
    RUN_STATE_CANCELLED,
    RUN_STATE_SUCCEEDED,
    CacheUsage,
    UploadFilesRequest,
)
from tunerd_server.runs.resources import Resources
from tunerd_trainer.data.cache_use import cache_lock, mark_used
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.uploads import Receiver, Uploads

log = logging.getLogger(__name__)

MAX_SUMS, RUNS_AT_ONCE = 50_000, 100
MAX_REST_SECONDS = 600


class CacheManager:
    def __init__(self, resources: Resources, limit_bytes: int | None, largest_upload: int) -> None:
        self._resources, self._limit_bytes, self._largest_upload = resources, limit_bytes, largest_upload
        self._uploads, self._pruning = Uploads(resources.cache_dir), asyncio.Lock()
        self._stream_starts: list[int] = []

    async def missing(self, sums: Sequence[str], total_bytes: int) -> list[str]:
        def look() -> list[str]:
            with cache_lock(self._resources.cache_dir):
                return [sha256 for sha256 in sums if not mark_used(self._uploads.stored(sha256))]

        self._require_within_limit(total_bytes)
        if len(sums) > MAX_SUMS:
            raise refusal("OUT_OF_RANGE", f"Ask about at most {MAX_SUMS:,} files at once.", field="sha256")
        return await asyncio.to_thread(look)

    async def receive(self, pieces: AsyncIterator[UploadFilesRequest]) -> None:
        size = 0
        self._stream_starts.append(started := time.time_ns())
        try:
            with Receiver(self._uploads) as receiver:
                async for piece in pieces:
                    self._require_within_limit(size := size + len(piece.data))
                    await asyncio.to_thread(receiver.add, piece.sha256, piece.data)
            await asyncio.to_thread(os.sync)  # Once, since a flush for each small file would take most of the time.
        finally:
            # An upload may outlast the grace of its first files. This leaves its client time to ask for them again.
            delay = (time.time_ns() - started) / 1e9
            asyncio.get_running_loop().call_later(delay, self._stream_starts.remove, started)

    async def prune(self, target_bytes: int | None) -> CacheUsage:
        """Without a target, it only measures."""
        async with self._pruning:
            request = await self._needs(target_bytes)
            job = Job(cache_folder=str(self._resources.cache_dir), prune=request)
            usage = (await self._resources.launcher.run(job)).cache
        if self._limit_bytes is not None:
            usage.limit_bytes = self._limit_bytes
        return usage

    async def keep_within_limit(self) -> None:
        changed, last_complaint = self._resources.cache_use_changed, ""
        while (limit := self._limit_bytes) is not None:
            changed.clear()
            started, complaint = time.monotonic(), ""
            try:
                usage = await self.prune(limit)
                if sum(part.size_bytes for part in usage.parts) > limit:
                    why = " ".join(map(describe, usage.warnings)) or "all that it holds is in use."
                    complaint = f"The cache is over --cache-size: {why}"
            except (ProblemError, OSError) as error:
                complaint = f"The cache cannot be pruned: {error}"
            if complaint not in ("", last_complaint):
                log.warning(complaint)
            last_complaint = complaint
            await asyncio.sleep(min(time.monotonic() - started, MAX_REST_SECONDS))  # At most half of one core.
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), MAX_REST_SECONDS)

    async def _needs(self, target_bytes: int | None) -> Prune:
        """Work that is not in a journal yet is covered by its time: all that it has marked is newer."""
        store, before = self._resources.store, 2**62
        request = Prune(target_bytes=target_bytes, spare_after=time.time_ns())
        request.uploading_since = min(self._stream_starts, default=request.spare_after)
        while rows := list(store.runs(before, RUNS_AT_ONCE)):
            before = rows[-1][0]
            for _, record in rows:
                run, pending = record.run, store.pending_operations(record.run.id)
                unready = [each for each in pending if each.operation.state == OPERATION_STATE_ACCEPTED]
                for each in unready:
                    request.spare_after = min(request.spare_after, each.operation.create_time.ToNanoseconds())
                if unready or run.state not in (RUN_STATE_SUCCEEDED, RUN_STATE_CANCELLED):
                    request.users.add(
                        recipe=record.recipe,
                        run_folder=str(self._resources.runs_dir / run.id),
                        # If the newest checkpoint is damaged, the run goes on from the one before it.
                        from_step=run.checkpoints[-2].step if run.checkpoints[1:] else record.recipe.first_step,
                        coming=[dataset for each in unready for dataset in each.swap.datasets],
                    )
            await asyncio.sleep(0)
        return request

    def _require_within_limit(self, size: int) -> None:
        if size > self._largest_upload:
            reason = f"The upload is larger than the {self._largest_upload:,} bytes that the daemon takes."
            raise refusal("UPLOAD_TOO_LARGE", reason, "Put the data in S3, or raise the daemon's --max-upload.")
