"""Reads a store of buckets through its fsspec file system."""

import errno
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import Backend, File, printable
from tunerd_trainer.storage.remote import Fetch, first_line, ranged_stream, remote_file


class BucketStore(Backend):
    scheme: str
    settings: str  # What to check when a request fails.
    tag_keys: tuple[str, ...]  # The first of these in an object's details tells its versions apart.
    _remote: Any

    @abstractmethod
    def _is_refusal(self, error: Exception) -> bool:
        """Whether the same request would fail again."""

    @abstractmethod
    def _opened(self, path: str) -> tuple[int, Fetch]:
        """The object's size, and a way to read the version that it has now."""

    def file(self, path: str) -> File | None:
        with suppress(FileNotFoundError), self._errors(path):
            info = self._info(path)
            return self._file(info) if info["type"] == "file" else None
        return None

    def files(self, folder: str, *, recursive: bool) -> list[File]:
        with self._errors(folder):
            found = self._remote.find(folder, detail=True).values() if recursive else self._remote.ls(folder, True)
        if all(info["type"] == "file" and self.scheme + info["name"] == folder.rstrip("/") for info in found):
            raise FileNotFoundError(errno.ENOENT, "No such folder", folder)  # fsspec lists a file as itself.
        return [self._file(info) for info in found if info["type"] == "file" and not info["name"].endswith("/")]

    def open(self, path: str) -> BinaryIO:
        with self._errors(path):
            size, fetch = self._opened(path)
        return ranged_stream(path, size, self._errors(path)(fetch))

    def _info(self, path: str) -> Mapping[str, Any]:
        return dict(self._remote.info(path))

    def _file(self, info: Mapping[str, Any]) -> File:
        return remote_file(
            self.scheme + info["name"], info["size"], next(filter(None, map(info.get, self.tag_keys)), "")
        )

    @contextmanager
    def _errors(self, path: str, *, writing: bool = False) -> Iterator[None]:
        """Turns the store's errors into problems, so that an outage is never mistaken for an unusable image."""
        try:
            yield
        except FileNotFoundError as error:
            if writing:
                raise refusal("STORAGE_REFUSED", f"The bucket of {path} does not exist.", "Create it.") from error
            raise FileNotFoundError(errno.ENOENT, "No such key", path) from error
        except Exception as error:  # The libraries and their transports share no exception class.
            if self._is_refusal(error):
                reason = f"{printable(path)} cannot be {'written' if writing else 'read'}: {self._why(error)}."
                raise refusal("STORAGE_REFUSED", reason, f"Check the path, and {self.settings}.") from error
            reason = f"{printable(path)} cannot be reached: {self._why(error)}."
            raise refusal("STORAGE_UNREACHABLE", reason, f"Check {self.settings}.") from error

    def _why(self, error: Exception) -> str:
        return first_line(error)
