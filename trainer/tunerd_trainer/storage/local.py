"""The daemon's own file systems."""

import errno
import os
import stat
import sys
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from tunerd_proto.dataset_files import walk_files
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage.allowed import AllowedPaths
from tunerd_trainer.storage.interface import Backend, File

# File timestamps may be this coarse, so a file this new can change again without its timestamps changing.
SETTLING_NANOSECONDS = 2 * 10**9


class Local(Backend):
    def __init__(self, allowed: AllowedPaths) -> None:
        self._allowed = allowed

    def file(self, path: str) -> File | None:
        return _file(path) if Path(path).is_file() else None

    def files(self, folder: str, *, recursive: bool) -> list[File]:
        if recursive:
            return list(map(_file, walk_files(folder, self._allowed.require)))
        return [_file(entry.path) for entry in os.scandir(folder) if not os.path.isdir(entry)]  # noqa: PTH112

    def open(self, path: str) -> BinaryIO:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Otherwise opening a named pipe would block.
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file", path)
        file = os.fdopen(descriptor, "rb")
        try:  # Check the open file, since a symlink may have replaced part of the path after the first check.
            self._allowed.require(path, opened_as=f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else "")
        except ProblemError:
            file.close()
            raise
        return file


def few_names(folder: str, limit: int) -> list[str] | None:
    """Returns the names in and below a folder. Stops early and returns None if there are more than `limit`."""
    folders, names = [folder], list[str]()
    while folders and len(names) <= limit:
        with suppress(OSError), os.scandir(folders.pop()) as listing:
            for entry in islice(listing, limit + 1):
                names.append(entry.name)
                folders += [entry.path] if entry.is_dir() else []
    return names if len(names) <= limit else None


def _file(path: str) -> File:
    try:
        info = os.stat(path)  # noqa: PTH116
    except OSError:  # A broken link, which is reported when it is read.
        return File(path, 0, "")
    stamp = f"{path} {info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
    return File(path, info.st_size, stamp if time.time_ns() - info.st_ctime_ns > SETTLING_NANOSECONDS else "")
