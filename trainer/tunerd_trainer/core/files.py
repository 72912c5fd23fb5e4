"""Atomic writes: a file or folder is either complete or absent."""

import errno
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tunerd_proto.v1 import Problem
from tunerd_trainer.problems import refusal

PARTIAL_SUFFIX = ".partial"
PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


def is_disk_full(error: BaseException) -> bool:
    """Matches the message, since safetensors and others wrap the OS error in their own exception types."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def disk_full(what: str) -> Problem:
    return Problem(code="DISK_FULL", reason=f"The disk has no room for {what}.", fix="Make room, and the run goes on.")


def require_known_format(path: Path, version: int, newest: int) -> None:
    if version > newest:
        reason = f"{path} has format {version}, and this tunerd reads up to {newest}."
        raise refusal("FORMAT_TOO_NEW", reason, "Upgrade tunerd.")


def key_of(*parts: object) -> str:
    """Hashes `parts` into a file name."""
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogateescape")).hexdigest()


def write_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    with writing(path, durable=durable) as file:
        file.write(data)


@contextmanager
def writing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_name(path)
    try:
        with partial.open("wb") as file:
            yield file
        if durable:
            _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        _sync(path.parent)


@contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `path`, durably, if the block succeeds."""
    partial = _partial_name(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _sync(written)
        remove_folder(path)
        partial.rename(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder beside `path`. If the process is killed, `remove_partials` deletes it."""
    (scratch := _partial_name(path)).mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def remove_folder(path: Path) -> None:
    """Renames first, so that a kill midway never leaves a half-deleted folder under the original name."""
    if path.exists():
        shutil.rmtree(discard(path))


def discard(path: Path) -> Path:
    """Renames the folder so that `remove_partials` deletes it."""
    return path.rename(_partial_name(path))


def remove_partials(folder: Path) -> None:
    """Deletes the partial folders that killed writers left in `folder`. No writer may be active there."""
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        if PARTIAL_NAME.fullmatch(partial.name):
            shutil.rmtree(partial, ignore_errors=True)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
