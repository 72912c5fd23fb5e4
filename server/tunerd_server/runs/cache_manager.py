"""Receives uploads, and keeps the cache within --cache-size without pruning what the runs still need."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from tunerd_proto.internal import Job, Prune
from tunerd_proto.text import describe
from tunerd_proto.v1 import CacheUsage, UploadFilesRequest, run_pb2
from tunerd_server.runs.resources import Resources
from tunerd_trainer.data.cache_use import cache_lock, mark_used
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.uploads import Receiver, Uploads

log = logging.getLogger(__name__)

MAX_CHECKSUMS, RUNS_PER_PAGE = 50_000, 100
MAX_PAUSE_SECONDS = 600


class CacheManager:
    def __init__(self, resources: Resources, limit_bytes: int | None, max_upload: int) -> None:
        self._resources, self._limit_bytes, self._max_upload = resources, limit_bytes, max_upload
        self._uploads, self._pruning = Uploads(resources.cache_dir), asyncio.Lock()
        self._stream_starts: list[int] = []

    async def missing(self, sums: Sequence[str], total_bytes: int) -> list[str]:
        def find_missing() -> list[str]:
            with cache_lock(self._resources.cache_dir):
                return [sha256 for sha256 in sums if not mark_used(self._uploads.stored(sha256))]

        self._require_within_limit(total_bytes)
        if len(sums) > MAX_CHECKSUMS:
            raise refusal("OUT_OF_RANGE", f"Ask about at most {MAX_CHECKSUMS:,} files at once.", field="sha256")
        return await asyncio.to_thread(find_missing)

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
            # An upload may outlast its first files' grace period. The delay gives the client time to mark them again.
            delay = (time.time_ns() - started) / 1e9
            asyncio.get_running_loop().call_later(delay, self._stream_starts.remove, started)

    async def prune(self, target_bytes: int | None) -> CacheUsage:
        """With no target, only measures the cache."""
        async with self._pruning:
            request = await self._prune_request(target_bytes)
            job = Job(cache_folder=str(self._resources.cache_dir), prune=request)
            usage = (await self._resources.launcher.run(job)).cache
        if self._limit_bytes is not None:
            usage.limit_bytes = self._limit_bytes
        return usage

    async def keep_within_limit(self) -> None:
        changed, last_warning = self._resources.cache_use_changed, ""
        while (limit := self._limit_bytes) is not None:
            changed.clear()
            started, warning = time.monotonic(), ""
            try:
                usage = await self.prune(limit)
                if sum(part.size_bytes for part in usage.parts) > limit:
                    why = " ".join(map(describe, usage.warnings)) or "everything in it is in use."
                    warning = f"The cache is over --cache-size: {why}"
            except (ProblemError, OSError) as error:
                warning = f"The cache cannot be pruned: {error}"
            if warning not in ("", last_warning):
                log.warning(warning)
            last_warning = warning
            await asyncio.sleep(min(time.monotonic() - started, MAX_PAUSE_SECONDS))  # At most half of one core.
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), MAX_PAUSE_SECONDS)

    async def _prune_request(self, target_bytes: int | None) -> Prune:
        """Lists what the runs need. Work that is in no journal yet is protected by `spare_after`, its start time."""
        store, before = self._resources.store, 2**62
        request = Prune(target_bytes=target_bytes, spare_after=time.time_ns())
        request.uploading_since = min(self._stream_starts, default=request.spare_after)
        while rows := list(store.runs(before, RUNS_PER_PAGE)):
            before = rows[-1][0]
            for _, record in rows:
                run, pending = record.run, store.pending_operations(record.run.id)
                unready = [each for each in pending if each.operation.state == run_pb2.OPERATION_STATE_ACCEPTED]
                for each in unready:
                    request.spare_after = min(request.spare_after, each.operation.create_time.ToNanoseconds())
                if unready or run.state not in (run_pb2.RUN_STATE_SUCCEEDED, run_pb2.RUN_STATE_CANCELLED):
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
        if size > self._max_upload:
            reason = f"The upload is larger than the daemon's limit of {self._max_upload:,} bytes."
            raise refusal("UPLOAD_TOO_LARGE", reason, "Put the data in S3, or raise the daemon's --max-upload.")
