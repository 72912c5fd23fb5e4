"""The storage interface. A failure of one file raises `OSError`; a failure of the storage raises `ProblemError`."""

import re
from abc import ABC, abstractmethod
from typing import BinaryIO, NamedTuple

HUB_SCHEME = "hf://"  # For exports. A dataset has the longer prefix of `hub_paths`.


class File(NamedTuple):
    path: str
    size: int
    stamp: str  # The same stamp means the same bytes. Empty if that cannot be known without reading them.

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Backend(ABC):
    @abstractmethod
    def file(self, path: str) -> File | None:
        """Returns None if `path` is a folder or does not exist."""

    @abstractmethod
    def files(self, folder: str, *, recursive: bool) -> list[File]:
        """In any order. Raises FileNotFoundError if there is no such folder."""

    @abstractmethod
    def open(self, path: str) -> BinaryIO: ...

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()


def without_upload(path: str) -> str:
    return re.sub(r"^upload://[0-9a-f]{64}(?=/)", "", path)


def printable(name: str) -> str:
    """Escapes unprintable characters for a message, and drops the upload:// prefix, which the user never typed."""
    name = without_upload(name)
    return name if name.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)
