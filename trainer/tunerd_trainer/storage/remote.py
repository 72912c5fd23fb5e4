"""What all stores across a network share: a file's stamp, the pauses between tries, and a stream read in ranges."""

import errno
import io
from collections import deque
from collections.abc import Callable
from typing import Any, BinaryIO

from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import File, printable

RANGE_BYTES = 8 * 2**20
RETRY_PAUSES = (0.25, 1.0)  # Seconds. They bridge a blip; the daemon waits out a longer outage, and says so.
SILENT_SECONDS = 20  # How long a server may send nothing.

# Gives the bytes from a start to before an end. Raises FileNotFoundError if the version that was opened is gone.
Fetch = Callable[[int, int], bytes]


def remote_file(path: str, size: int, tag: str | None) -> File:
    return File(path, size, f"{path} {size} {tag}" if tag else "")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def ranged_stream(path: str, size: int, fetch: Fetch) -> BinaryIO:
    """Fetches only when it is read, unlike the streams of s3fs and gcsfs, which may prefetch in the background."""
    return io.BufferedReader(_Ranges(path, size, fetch))


class _Ranges(io.RawIOBase):
    def __init__(self, path: str, size: int, fetch: Fetch) -> None:
        self._path, self._size, self._fetch, self._position = path, size, fetch, 0
        # Two, so that a step back over a range's edge fetches nothing again.
        self._held = deque[tuple[int, memoryview]](maxlen=2)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "A seek before the start of the file", self._path)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(RANGE_BYTES), b""))

    def close(self) -> None:
        self._held.clear()
        super().close()

    def _take(self, limit: int) -> memoryview:
        if self._position >= self._size:
            return memoryview(b"")
        held = (each for each in self._held if 0 <= self._position - each[0] < len(each[1]))
        start, data = next(held, None) or self._fetch_next()
        taken = data[self._position - start :][:limit]
        self._position += len(taken)
        return taken

    def _fetch_next(self) -> tuple[int, memoryview]:
        start, end = self._position, min(self._position + RANGE_BYTES, self._size)
        try:
            data = self._fetch(start, end)
        except FileNotFoundError as error:
            raise OSError(errno.EBUSY, "Replaced or deleted while it was read", self._path) from error
        if len(data) != end - start:  # Otherwise the file would look truncated, and so damaged.
            reason = f"The server of {printable(self._path)} sent {len(data):,} bytes for a range of {end - start:,}."
            raise refusal("STORAGE_UNREACHABLE", reason, "Check that it, and any proxy before it, serves ranges.")
        self._held.append((start, memoryview(data)))
        return self._held[-1]
