"""Splits long answers: lists into pages, and files into chunks."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from tunerd_proto.v1 import Chunk
from tunerd_trainer.problems import refusal

CHUNK_BYTES = 2**20
MAX_PAGE_BYTES = 3 * 2**20  # gRPC's clients accept at most 4 MiB by default.


def page_number(token: str, rpc: str) -> int | None:
    if token and not (token.isascii() and token.isdigit() and len(token) < 18):
        raise refusal("BAD_PAGE_TOKEN", f"The page token did not come from {rpc}.", field="page_token")
    return int(token) if token else None


def page_size(asked: int) -> int:
    if asked < 0:
        raise refusal("OUT_OF_RANGE", "The page size cannot be negative.", field="page_size")
    return min(asked or 100, 1000)


async def file_chunks(path: Path, offset: int) -> AsyncIterator[Chunk]:
    if offset < 0:
        raise refusal("OUT_OF_RANGE", "The offset cannot be negative.", field="offset")
    try:
        file = await asyncio.to_thread(path.open, "rb")
    except FileNotFoundError as error:
        raise refusal("ARTIFACT_NOT_FOUND", f"{path} has been removed from the daemon's disk.") from error
    with file:
        file.seek(offset)
        while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield Chunk(data=data)
