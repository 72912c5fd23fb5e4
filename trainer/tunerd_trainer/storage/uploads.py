"""Uploaded datasets. A file is stored under its checksum, so a name from a client is never used as a path on disk."""

import errno
import hashlib
import os
import re
import threading
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, Self

from google.protobuf.message import DecodeError

from tunerd_proto.v1 import UploadListing
from tunerd_trainer.core.files import writing
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.interface import Backend, File, printable

SCHEME = "upload://"
KIND = "uploads"
SHA256 = re.compile(r"[0-9a-f]{64}")
MAX_LISTING = 2**30


class Uploads(Backend):
    def __init__(self, cache_folder: Path) -> None:
        self._folder = cache_folder / KIND
        self._listing = cache(self._read_listing)
        self._sorted = cache(lambda upload: sorted(self._listing(upload)))

    def file(self, path: str) -> File | None:
        digest = self._digests(path).get(path)
        return self._file(path, digest) if digest else None

    def files(self, folder: str, *, recursive: bool) -> list[File]:
        prefix, digests = f"{folder.rstrip('/')}/", self._digests(folder)
        paths = self._sorted(_upload_of(folder))
        below = paths[bisect_left(paths, prefix) : bisect_left(paths, f"{prefix[:-1]}0")]  # "0" comes after "/".
        if not below:
            raise FileNotFoundError(errno.ENOENT, "Not in the upload", folder)
        return [self._file(path, digests[path]) for path in below if recursive or "/" not in path[len(prefix) :]]

    def open(self, path: str) -> BinaryIO:
        return self._stored_as(path).open("rb")

    def read(self, path: str) -> bytes:
        stored = self._stored_as(path)
        if hashlib.sha256(data := stored.read_bytes()).hexdigest() != stored.name:
            stored.unlink()
            raise _gone(path)
        return data

    def stored(self, sha256: str) -> Path:
        if not SHA256.fullmatch(sha256):
            raise refusal("BAD_UPLOAD", f"{sha256[:80]!r} is not a SHA-256 in lower-case hexadecimal.")
        return self._folder / sha256[:2] / sha256

    def stored_for(self, path: str) -> Iterable[Path]:
        """All the files of the upload that `path` is in."""
        return map(self.stored, (_upload_of(path), *self._digests(path).values()))

    def _digests(self, path: str) -> dict[str, str]:
        return self._listing(_upload_of(path))

    def _stored_as(self, path: str) -> Path:
        if not (digest := self._digests(path).get(path)):
            raise FileNotFoundError(errno.ENOENT, "Not in the upload", path)
        return self.stored(digest)

    def _file(self, path: str, digest: str) -> File:
        try:
            return File(path, self.stored(digest).stat().st_size, digest)
        except FileNotFoundError as error:
            raise _gone(path) from error

    def _read_listing(self, upload: str) -> dict[str, str]:
        root = SCHEME + upload
        try:
            if self._file(root, upload).size > MAX_LISTING:
                raise DecodeError
            files = UploadListing.FromString(self.stored(upload).read_bytes()).files
        except DecodeError as error:
            raise refusal("BAD_UPLOAD", f"{root} is not an UploadListing of at most 1 GiB.") from error
        digests = {os.fsdecode(file.name): file.sha256 for file in files}
        for name in digests:
            if {"", ".", ".."} & set(name.split("/")):
                reason = f"{root} contains the name '{printable(name[:200])}', which does not stay within the upload."
                raise refusal("BAD_UPLOAD", reason, "Give relative names, with no empty, '.' or '..' parts.")
        return {f"{root}/{name}": digest for name, digest in digests.items()}


class Receiver:
    """Writes the files of one upload stream. A file appears only once it is complete and matches its checksum."""

    def __init__(self, uploads: Uploads) -> None:
        self._uploads, self._open = uploads, ExitStack()
        self._file: BinaryIO | None = None
        self._wanted, self._digest = "", hashlib.sha256()
        self._busy = threading.Lock()  # A cancelled call can end while its last chunk is still being written.
        self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        with self._busy, suppress(*(ProblemError, OSError) if error_type else ()):
            self._ended = True
            self._finish()

    def add(self, sha256: str, data: bytes) -> None:
        """A non-empty `sha256` starts the next file."""
        with self._busy:
            if sha256 and not self._ended:
                self._finish()
                self._file = self._open.enter_context(writing(self._uploads.stored(sha256), durable=False))
                self._wanted, self._digest = sha256, hashlib.sha256()
            if not self._file:
                raise refusal("BAD_UPLOAD", "The first piece of the upload has no sha256.")
            self._file.write(data)
            self._digest.update(data)

    def _finish(self) -> None:
        file, self._file = self._file, None
        with self._open:
            if file and self._digest.hexdigest() != self._wanted:
                reason = f"The bytes sent for {self._wanted} do not match that checksum."
                raise refusal("BAD_UPLOAD", reason, "If a file changed while it was sent, upload again.")


def _upload_of(path: str) -> str:
    return path.removeprefix(SCHEME).partition("/")[0]


def _gone(path: str) -> ProblemError:
    return refusal("UPLOAD_GONE", f"The daemon does not have {printable(path)}.", "Send the data with --upload.")
