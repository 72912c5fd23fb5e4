"""Receives a tenant's uploads. A checksum means nothing outside that tenant's own cache."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence

from tunerd_proto.v1 import UploadFilesRequest
from tunerd_server.runs.resources import Resources
from tunerd_trainer.data.cache_use import cache_lock, mark_used
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.uploads import Receiver, Uploads

MAX_CHECKSUMS = 50_000


async def missing_files(resources: Resources, sums: Sequence[str], total_bytes: int, max_upload: float) -> list[str]:
    def find_missing() -> list[str]:
        with cache_lock(resources.cache_dir):
            return [sha256 for sha256 in sums if not mark_used(uploads.stored(sha256))]

    uploads = Uploads(resources.cache_dir)
    _require_within_limit(total_bytes, max_upload)
    if total_bytes > resources.tenant.max_disk:
        await resources.disk.require_room(total_bytes, "the upload")
    if len(sums) > MAX_CHECKSUMS:
        raise refusal("OUT_OF_RANGE", f"Ask about at most {MAX_CHECKSUMS:,} files at once.", field="sha256")
    return await asyncio.to_thread(find_missing)


async def receive_files(resources: Resources, pieces: AsyncIterator[UploadFilesRequest], max_upload: float) -> int:
    """Returns the number of bytes received."""
    size = 0
    await resources.disk.require_room(0, "the upload")
    with resources.disk.uploading():
        with Receiver(Uploads(resources.cache_dir)) as receiver:
            async for piece in pieces:
                _require_within_limit(size := size + len(piece.data), max_upload)
                await resources.disk.count_upload(len(piece.data))
                await asyncio.to_thread(receiver.add, piece.sha256, piece.data)
        await asyncio.to_thread(os.sync)  # Once, since a flush for each small file would take most of the time.
    return size


def _require_within_limit(size: int, max_upload: float) -> None:
    if size > max_upload:
        reason = f"The upload is larger than the daemon's limit of {max_upload:,} bytes."
        raise refusal("UPLOAD_TOO_LARGE", reason, "Put the data in S3, or raise the daemon's --max-upload.")
