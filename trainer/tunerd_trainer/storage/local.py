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

# A file system's clock may tick this slowly, so a file this new can change again and keep its times.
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
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Or a named pipe would never open.
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file", path)
        file = os.fdopen(descriptor, "rb")
        try:  # By what was opened, since a link may have been put in its way after it was checked.
            self._allowed.require(path, opened_as=f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else "")
        except ProblemError:
            file.close()
            raise
        return file


def few_names(folder: str, most: int) -> list[str] | None:
    """The names in and below a folder, or None if there are more than `most`, which is all that it looks at."""
    folders, names = [folder], list[str]()
    while folders and len(names) <= most:
        with suppress(OSError), os.scandir(folders.pop()) as listing:
            for entry in islice(listing, most + 1):
                names.append(entry.name)
                folders += [entry.path] if entry.is_dir() else []
    return names if len(names) <= most else None


def _file(path: str) -> File:
    try:
        facts = os.stat(path)  # noqa: PTH116
    except OSError:  # A broken link, which is named when it is read.
        return File(path, 0, "")
    stamp = f"{path} {facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    return File(path, facts.st_size, stamp if time.time_ns() - facts.st_ctime_ns > SETTLING_NANOSECONDS else "")
