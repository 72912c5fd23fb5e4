"""Reads a ZIP or an uncompressed tar file in place, as the folder of the same name: `photos.zip/fox.png`."""

import errno
import io
import posixpath
import tarfile
import threading
import weakref
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, BinaryIO, NamedTuple

from tunerd_trainer.core.text import decode_text
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import Backend, File, printable

MAX_MEMBER = 2**30
ENCRYPTED, UTF8_NAME = 0x1, 0x800  # Flags of a ZIP's member.
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, ValueError, NotImplementedError)


class Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


class Archive(Backend):
    def __init__(self, archive: File, stream: BinaryIO) -> None:
        """Takes ownership of `stream`. Nothing is unpacked, so a member's name is never used as a path on disk."""
        weakref.finalize(self, stream.close)
        self._stamp, self._reading = archive.stamp, threading.Lock()  # All members share the stream's position.
        try:
            members = _zip_members(stream) if archive.name.lower().endswith(".zip") else _tar_members(stream)
            self._members = {archive.path + posixpath.normpath(f"/{each.name.lstrip('/')}"): each for each in members}
        except DAMAGE as error:
            reason = f"{printable(archive.path)} cannot be read as an archive: {error}."
            raise refusal("DATASET_UNREADABLE", reason, "Unpack it, and give the folder instead.") from error

    def file(self, path: str) -> File | None:
        member = self._members.get(path)
        return File(path, member.size, self._stamp and f"{self._stamp} {member.name}") if member else None

    def files(self, folder: str, *, recursive: bool) -> list[File]:
        prefix = f"{folder.rstrip('/')}/"
        if not (below := [path for path in self._members if path.startswith(prefix)]):
            raise FileNotFoundError(errno.ENOENT, "Not in the archive", folder)
        return [file for path in below if (recursive or "/" not in path[len(prefix) :]) and (file := self.file(path))]

    def open(self, path: str) -> BinaryIO:
        if not (member := self._members.get(path)):
            raise FileNotFoundError(errno.ENOENT, "Not in the archive", path)
        if member.size > MAX_MEMBER:
            raise OSError(errno.EFBIG, "Over 1 GiB, so the archive must be unpacked first", path)
        try:
            with self._reading, member.open() or io.BytesIO() as stream:
                return io.BytesIO(stream.read(member.size))  # The size also bounds what a false header unpacks to.
        except (*DAMAGE, KeyError) as error:
            raise OSError(errno.EINVAL, "Damaged or missing in the archive", path) from error


def _zip_members(stream: BinaryIO) -> Iterator[Member]:
    archive = zipfile.ZipFile(stream)
    members = [each for each in archive.infolist() if not each.filename.endswith(("/", "\\"))]
    if repeated := [name for name, count in Counter(each.filename for each in members).items() if count > 1]:
        raise ValueError(f"it has several files named {printable(repeated[0])}")
    # Without the flag, a name is in the code page of the computer that wrote it, and zipfile assumes cp437.
    legacy = "\n".join(each.filename for each in members if not each.flag_bits & UTF8_NAME)
    code_page = "ascii" if legacy.isascii() else decode_text(legacy.encode("cp437"), "")[1]
    for each in members:
        if each.flag_bits & ENCRYPTED or each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is encrypted, or compressed with another method than Deflate")
        name = each.filename if each.flag_bits & UTF8_NAME else each.filename.encode("cp437").decode(code_page)
        yield Member(name.replace("\\", "/"), each.file_size, partial(archive.open, each))


def _tar_members(stream: BinaryIO) -> Iterator[Member]:
    archive = tarfile.TarFile(fileobj=stream)
    sizes = {each.name: each.size for each in archive.getmembers()}
    for each in archive.getmembers():
        if each.islnk():  # tar stores a file's second name as a link to its first.
            yield Member(each.name, sizes.get(each.linkname, 0), partial(archive.extractfile, each))
        elif not each.isdir():  # A symbolic link is listed as an empty file, so that it is named as skipped.
            yield Member(each.name, each.size, partial(archive.extractfile, each) if each.isfile() else io.BytesIO)
