"""A backup's format: an uncompressed tar of regular files, between a header and one checksum of them all."""

import hashlib
import json
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tunerd_proto.names import ADMIN, ID, TENANT_NAME
from tunerd_proto.version import VERSION
from tunerd_trainer.core.files import require_known_format
from tunerd_trainer.data.cache_use import TENANT_PREFIX
from tunerd_trainer.problems import ProblemError, refusal

FORMAT_VERSION = 1
HEADER, CHECKSUM = "tunerd-backup.json", "tunerd-backup.sha256"
CHUNK_BYTES = 2**20
OF_TENANT = rf"({TENANT_PREFIX}{TENANT_NAME.pattern}/)?"
STATE_FILE = re.compile(
    rf"tunerd\.db|tenants/(?!{ADMIN}\.){TENANT_NAME.pattern}\.db|audit/[a-z]+\.jsonl(\.\d+)?"
    rf"|runs/{OF_TENANT}{ID.pattern}/.+|cache/{OF_TENANT}uploads/[0-9a-f]{{2}}/[0-9a-f]{{64}}",
    re.DOTALL,
)


class ArchiveWriter:
    """Each method yields the archive's next bytes, so that a backup of any size needs no room on the daemon's disk."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def begin(self) -> Iterator[bytes]:
        header = json.dumps({"format_version": FORMAT_VERSION, "tunerd": VERSION}).encode()
        return self._member(HEADER, len(header), 0, iter([header]))

    def add(self, name: str, path: Path) -> Iterator[bytes]:
        """Of a file that grows, such as a log, this takes the bytes that it has when it is opened."""
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            yield from self._member(name, stat.st_size, int(stat.st_mtime), _first_bytes(file, stat.st_size))

    def end(self) -> Iterator[bytes]:
        checksum = self._digest.hexdigest().encode()
        yield from self._member(CHECKSUM, len(checksum), 0, iter([checksum]))
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _member(self, name: str, size: int, mtime: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
        member = tarfile.TarInfo(name)
        member.size, member.mtime, member.mode = size, mtime, 0o600
        self._digest.update(_identity(member))
        yield member.tobuf(tarfile.PAX_FORMAT)
        for chunk in chunks:
            self._digest.update(chunk)
            yield chunk
        yield bytes(-size % tarfile.BLOCKSIZE)


def extract(archive: Path, folder: Path) -> None:
    """Writes only regular files, only below `folder`, and no more bytes than the archive has."""
    digest = hashlib.sha256()
    try:
        with tarfile.open(archive, "r|") as tar:
            for number, member in enumerate(tar):
                if not member.isreg() or member.issparse() or not (file := tar.extractfile(member)):
                    raise damaged(archive, f"{member.name[:200]!r} in it is not a regular file")
                if member.name == CHECKSUM and number:
                    if file.read(CHUNK_BYTES) != digest.hexdigest().encode() or tar.next():
                        raise damaged(archive, "it does not match its checksum")
                    return
                digest.update(_identity(member))
                if number:
                    _write(member, file, folder / _checked_name(archive, member.name), digest.update)
                else:
                    digest.update(_checked_header(archive, member.name, file))
    except (tarfile.TarError, EOFError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        raise damaged(archive, "it is cut short, damaged or compressed") from error
    except (FileExistsError, NotADirectoryError) as error:
        raise damaged(archive, "it has one name twice") from error
    raise damaged(archive, "it is cut short or damaged")


def damaged(archive: Path, why: str) -> ProblemError:
    fix = "Give a file just as `tunerd backup` wrote it. For a compressed one: gunzip -c FILE | tunerd restore - ..."
    return refusal("BACKUP_DAMAGED", f"{archive} cannot be restored: {why}. Nothing was written.", fix)


def _checked_header(archive: Path, name: str, file: IO[bytes]) -> bytes:
    header = json.loads(data := file.read(CHUNK_BYTES)) if name == HEADER else None
    if not isinstance(header, dict) or not isinstance(header.get("format_version"), int):
        raise damaged(archive, "it is not a backup of tunerd")
    require_known_format(archive, header["format_version"], FORMAT_VERSION)
    return data


def _checked_name(archive: Path, name: str) -> str:
    if not stays_within(name) or not STATE_FILE.fullmatch(name):
        raise damaged(archive, f"{name[:200]!r} in it is not a file of a state folder")
    return name


def stays_within(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/")) and "\0" not in name


def _write(member: tarfile.TarInfo, source: IO[bytes], path: Path, on_chunk: Callable[[bytes], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as target:
        while chunk := source.read(CHUNK_BYTES):
            on_chunk(chunk)
            target.write(chunk)
    for dated in (path, path.parent):  # A checkpoint's age is that of its folder.
        os.utime(dated, (member.mtime, member.mtime))


def _identity(member: tarfile.TarInfo) -> bytes:
    return os.fsencode(f"{member.name}\0{member.size}\0")


def _first_bytes(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        if not (chunk := file.read(min(size, CHUNK_BYTES))):
            raise OSError(f"{file.name} was shortened while it was read")
        size -= len(chunk)
        yield chunk
