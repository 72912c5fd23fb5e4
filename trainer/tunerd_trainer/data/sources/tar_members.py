"""Walks through a tar file in one pass. A member is known by its offset, so its name is never used as a path."""

import tarfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from tunerd_trainer.storage.archives import MAX_MEMBER

BLOCK = tarfile.BLOCKSIZE
MAX_HEADER = 2**16  # For a long name or extended attributes, which tarfile would read whatever their size.
# Besides its own errors, tarfile raises these for a forged header.
DAMAGE = (tarfile.TarError, ValueError, IndexError, RecursionError)


class Member(NamedTuple):
    name: str
    offset: int  # Of its data.
    size: int
    is_file: bool  # False for a link, a device or a sparse file, none of which is read.


class DamagedTarError(ValueError):
    """Nothing from `offset` on can be read."""

    def __init__(self, offset: int) -> None:
        super().__init__(offset)
        self.offset = offset


class _HeaderStream:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER:
            raise ValueError("the header is too long")
        return self._stream.read(size)


def members_of(stream: BinaryIO, size: int) -> Iterator[Member]:
    """Yields all but the folders, also of several tar files that were concatenated. The caller may read between two."""
    headers: Any = _HeaderStream(stream)
    position = 0
    while True:
        try:
            stream.seek(position)
            archive = tarfile.TarFile(fileobj=headers)
            while found := archive.next():
                if found.size < 0 or not position < archive.offset <= size:
                    raise DamagedTarError(position)
                position = archive.offset
                if not found.isdir():
                    yield Member(found.name, found.offset_data, found.size, found.isreg() and not found.issparse())
        except DAMAGE as error:
            raise DamagedTarError(position) from error
        # tarfile takes a damaged header, or a file that was cut off, for the end. A real end is a block of zeros.
        end, position = position, _after_zeros(stream, position)
        if position == end:
            raise DamagedTarError(end)
        if position >= size:
            return


def read_members(stream: BinaryIO, offsets: Sequence[int]) -> Iterator[bytes]:
    """Yields the data at each offset, or b"" if no member is there any more."""
    for offset in offsets:
        stream.seek(offset - BLOCK)
        try:
            size = tarfile.TarInfo.frombuf(stream.read(BLOCK), "latin-1", "strict").size
        except DAMAGE:
            size = 0
        yield stream.read(size) if 0 < size <= MAX_MEMBER else b""


def _after_zeros(stream: BinaryIO, position: int) -> int:
    stream.seek(position)
    while (block := stream.read(BLOCK)) and not block.strip(b"\0"):
        position += len(block)
    return position
