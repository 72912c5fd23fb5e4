"""Messages between the daemon and a job or a node: each is its length, then its bytes."""

import asyncio
import socket

from google.protobuf.message import Message

HEADER_BYTES = 4


def frame(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(HEADER_BYTES) + data


def read_frame(channel: socket.socket) -> bytes | None:
    """Returns None once the peer has closed. Never reads ahead, since the next message may be for another process."""
    try:
        header = _exactly(channel, HEADER_BYTES)
        return _exactly(channel, int.from_bytes(header))
    except ConnectionError:
        return None


def _exactly(channel: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (piece := channel.recv(length - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += piece
    return data


async def receive_frame(stream: asyncio.StreamReader, max_bytes: int = 2**32) -> bytes | None:
    try:
        length = int.from_bytes(await stream.readexactly(HEADER_BYTES))
        return await stream.readexactly(length) if length <= max_bytes else None
    except (asyncio.IncompleteReadError, OSError):
        return None
