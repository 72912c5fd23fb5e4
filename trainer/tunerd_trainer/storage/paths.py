"""Reads any dataset path, whichever storage it names."""

import errno
import posixpath
import re
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from tunerd_proto.dataset_files import READ_ARCHIVE, URL, folded, is_junk
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage import gcs, hub_paths, s3, uploads
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths
from tunerd_trainer.storage.archives import Archive
from tunerd_trainer.storage.hub_datasets import HubDatasets
from tunerd_trainer.storage.interface import HUB_SCHEME, Backend, File, printable
from tunerd_trainer.storage.local import Local

REMOTE_PREFIXES = (s3.SCHEME, gcs.SCHEME, hub_paths.PREFIX)
MAX_REMOTE_LISTINGS = 100
# These errors mean that the storage failed, not the requested file.
OUTAGES = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Storage:
    """Caches folder listings, so create a new one for each job."""

    def __init__(self, cache_folder: Path, allowed: AllowedPaths = ANYWHERE) -> None:
        self._allowed = allowed
        self.uploads = uploads.Uploads(cache_folder)
        self._hub = HubDatasets()
        self._names: dict[str, dict[str, File]] = {}
        self._walked: set[str] = set()
        self._archives: dict[str, Archive | None] = {}
        self._opening = threading.Lock()

    def pinned(self, path: str) -> str:
        """Gives a path in a Hub dataset the commit that its revision names now. Any other path is unchanged."""
        if not path.startswith(hub_paths.PREFIX):
            return path
        self._allowed.require(path)
        return self._hub.pinned(path)

    def file(self, path: str) -> File | None:
        path = self.pinned(path)
        with outages(path):
            return self._backend(path).file(path)

    def walk(self, folder: str) -> list[File]:
        """Sorted by relative path, so that the same files give the same run wherever they are stored."""
        folder = self.pinned(folder)
        with outages(folder):
            files = self._backend(folder, is_folder=True).files(folder, recursive=True)
        start = len(folder.rstrip("/")) + 1
        parts = ((path_order(file.path[start:]), file) for file in files)
        return [file for _, file in sorted(each for each in parts if not any(map(is_junk, each[0])))]

    def files_in(self, folder: str) -> list[File]:
        """Like `walk`, without the subfolders."""
        folder = self.pinned(folder)
        with outages(folder):
            files = self._backend(folder, is_folder=True).files(folder, recursive=False)
        return sorted((file for file in files if not is_junk(file.name)), key=lambda file: path_order(file.name))

    def find(self, path: str, root: str) -> File | None:
        """Finds a file as Windows or macOS would: ignoring the name's letter case and Unicode normalization.

        `root` is the folder that contains most such paths. A remote one may be listed whole, to save requests.
        """
        is_below, path = path.startswith(root), self.pinned(path)
        root = self._hub.pinned(root) if is_below else root
        for spelling in dict.fromkeys((path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))):
            folder, _, name = spelling.rpartition("/")
            names = self._names_in(folder, root)
            if found := names.get(name) or names.get(folded(name)):
                self._allowed.require(found.path)
                return found
        return None

    def open(self, path: str) -> BinaryIO:
        """The stream is seekable, and for one thread at a time."""
        path = self.pinned(path)
        with outages(path):
            return self._backend(path).open(path)

    def read(self, path: str) -> bytes:
        path = self.pinned(path)
        with outages(path):
            return self._backend(path).read(path)

    def _names_in(self, folder: str, root: str) -> dict[str, File]:
        is_slow = is_remote(root) or READ_ARCHIVE.search(root)
        if is_slow and folder.startswith(f"{root}/") and len(self._names) > MAX_REMOTE_LISTINGS:
            if root not in self._walked:  # A request for each of many folders would take hours.
                self._walked.add(root)
                self._index_folder(root, recursive=True)
        elif folder not in self._names:
            self._index_folder(folder, recursive=False)
        return self._names.setdefault(folder, {})

    def _index_folder(self, folder: str, *, recursive: bool) -> None:
        with suppress(OSError, ValueError), outages(folder):
            for file in sorted(self._backend(folder, is_folder=True).files(folder or "/", recursive=recursive)):
                names = self._names.setdefault(file.path.rpartition("/")[0], {})
                names.setdefault(folded(file.name), file)
                names[file.name] = file

    def _backend(self, path: str, *, is_folder: bool = False) -> Backend:
        self._allowed.require(path)
        for match in READ_ARCHIVE.finditer(path):
            if (is_folder or match.end() < len(path)) and (archive := self._archive(path[: match.end()])):
                return archive
        return self._store(path)

    def _archive(self, path: str) -> Archive | None:
        """Returns None for a folder that is only named like an archive."""
        with self._opening:
            if path not in self._archives:
                file = self._store(path).file(path) if self._allowed.allows(path) else None
                self._archives[path] = Archive(file, self._store(path).open(path)) if file else None
            return self._archives[path]

    def _store(self, path: str) -> Backend:
        if path.startswith(s3.SCHEME):
            return self._s3
        if path.startswith(gcs.SCHEME):
            return self._gcs
        if path.startswith(HUB_SCHEME):
            return self._hub
        return self.uploads if path.startswith(uploads.SCHEME) else Local(self._allowed)

    @cached_property
    def _s3(self) -> s3.S3:
        return s3.S3()

    @cached_property
    def _gcs(self) -> gcs.GCS:
        return gcs.GCS()


def is_remote(path: str) -> bool:
    return path.startswith((s3.SCHEME, gcs.SCHEME, HUB_SCHEME))


def path_order(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).split("/")


def joined(folder: str, name: str) -> str:
    """Neither `..` nor an absolute name leads out of a bucket, a repository or an upload."""
    root = match[0] if (match := URL.match(folder)) else ""
    if place := hub_paths.parse(folder):
        root = folder.removesuffix(place.rest)
    return root + posixpath.normpath(posixpath.join(folder[len(root) :] or "/", name))


def url_error(path: str, schemes: tuple[str, ...] = (*REMOTE_PREFIXES, uploads.SCHEME)) -> str:
    """Returns why a URL is not accepted, or "". Never quotes the URL, which may contain a secret."""
    if not (match := URL.match(path)):
        return ""
    if hub_paths.PREFIX in schemes and path.startswith(HUB_SCHEME):
        return "" if hub_paths.parse(path) else f"the URL must be {hub_paths.FORM}, with no . or .. in it"
    if hub_paths.names_datasets(path) or (path.startswith(gcs.SCHEME) and gcs.SCHEME not in schemes):
        return f"{gcs.SCHEME} and {hub_paths.PREFIX} can only be read"
    if not path.startswith(schemes):
        return f"the URL does not begin with {' or '.join(schemes)}"
    if not re.fullmatch(r"[\w.-]+", match[0].partition("://")[2]) or "?versionId=" in path:
        return "the URL must have only BUCKET/KEY, since the endpoint and the credentials are the daemon's"
    return ""


@contextmanager
def outages(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in OUTAGES:
            raise
        reason = f"{printable(path)} cannot be read: {error.strerror}."
        raise refusal("STORAGE_UNREACHABLE", reason, "Check the file system.") from error
