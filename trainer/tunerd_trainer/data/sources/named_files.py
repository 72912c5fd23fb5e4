"""Finds the image files that a table's cells name."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from urllib.parse import unquote

from tunerd_proto.dataset_files import URL, folded, split_suffix
from tunerd_trainer.storage.interface import File, printable, without_upload
from tunerd_trainer.storage.paths import REMOTE_PREFIXES, Storage, joined, url_error

WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]")


class NamedFiles:
    """`all_names` gives every name in the table. It is called only if an absolute path does not exist.

    A name may leave out one of the `suffixes`.
    """

    def __init__(
        self, storage: Storage, folder: str, all_names: Callable[[], Iterable[str]], suffixes: Sequence[str]
    ) -> None:
        self._suffixes = suffixes
        self._storage, self._folder, self._all_names = storage, folder, all_names
        self._windows_paths: dict[File, str] = {}

    def find(self, name: str) -> File:
        """Raises ValueError with the reason to skip the row."""
        if not name:
            raise ValueError("the row names no image")
        if name.startswith("file://"):
            name = unquote(name.removeprefix("file://"))
        if fault := url_error(name, REMOTE_PREFIXES):
            raise ValueError(f"the image cannot be fetched: {fault}")
        paths = [name] if URL.match(name) else (joined(self._folder, each) for each in self._spellings(name))
        if not (found := next(filter(None, (self._storage.find(path, self._folder) for path in paths)), None)):
            where = "" if URL.match(name) or name[0] == "/" else f" in {printable(self._folder)} (see `image_folder`)"
            raise ValueError(f"the image {printable(name[:200])} does not exist{where}")
        if WINDOWS_PATH.match(name) and folded(first := self._windows_paths.setdefault(found, name)) != folded(name):
            raise ValueError(printable(f"the paths {name} and {first} match the same file"))
        return found

    def _spellings(self, name: str) -> Iterator[str]:
        yield name
        yield (name := name.replace("\\", "/"))
        if WINDOWS_PATH.match(name):  # A trailing part of the path may exist beside the table.
            yield from (name[match.end() :] for match in re.finditer("/", name))
        folder, _, file = name.rpartition("/")
        elsewhere = [f"{each}/{file}" for each in ((folder or "images").lower(), (folder or "images").title())]
        yield from elsewhere
        if split_suffix(name)[1] not in self._suffixes:
            yield from (stem + suffix for stem in (name, *elsewhere) for suffix in self._suffixes)
        if name.startswith("/"):
            yield from (name[match.end() :] for match in re.finditer("/", name) if match.start() <= self._moved_length)

    @cached_property
    def _moved_length(self) -> int:
        """How much of an absolute path may differ because the dataset was moved, or -1 if it was not.

        Only the folders that all the paths share may, so that a missing birds/1.png is never taken for another 1.png.
        """
        folders = {posixpath.dirname(name) for name in self._all_names() if name.startswith("/")}
        own = f"{without_upload(self._folder)}/"
        if not folders or any(f"{folder}/".startswith(own) for folder in folders):
            return -1
        return len(posixpath.commonpath(folders))
