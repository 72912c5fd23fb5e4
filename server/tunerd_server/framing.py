"""Messages on the private socket between the daemon and a job: each is its length, then its bytes."""

import asyncio
from typing import BinaryIO

from google.protobuf.message import Message

HEADER_BYTES = 4


def frame(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(HEADER_BYTES) + data


def read_frame(stream: BinaryIO) -> bytes | None:
    """None once the other side has gone."""
    try:
        header = stream.read(HEADER_BYTES)
        data = stream.read(length := int.from_bytes(header))
    except ConnectionError:
        return None
    return data if len(header) == HEADER_BYTES and len(data) == length else None


async def receive_frame(stream: asyncio.StreamReader) -> bytes | None:
    try:
        return await stream.readexactly(int.from_bytes(await stream.readexactly(HEADER_BYTES)))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
