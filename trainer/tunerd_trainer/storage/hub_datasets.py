"""Datasets on the Hugging Face Hub, read in place at one commit. Nothing is stored in the Hub's cache."""

import errno
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, BinaryIO
from urllib.parse import quote, urlsplit

from tunerd_trainer.storage.hub_paths import COMMIT, HubPath, parse
from tunerd_trainer.storage.hub_requests import ask, json_of, unreachable
from tunerd_trainer.storage.interface import Backend, File
from tunerd_trainer.storage.remote import ranged_stream, remote_file


class HubDatasets(Backend):
    def __init__(self) -> None:
        self._commits: dict[tuple[str, str], str] = {}
        self._resolving = threading.Lock()  # Two threads must not see two commits of one branch.
        self._readable: set[str] = set()
        self._files: dict[str, File] = {}  # A commit's files never change.

    def pinned(self, path: str) -> str:
        return place.at(self._commit(place)) if (place := parse(path)) else path

    def file(self, path: str) -> File | None:
        with suppress(FileNotFoundError):
            place = self._place(path)
            if place.inner and (path := place.at(place.revision)) not in self._files:
                self._require_readable(place)
                answer = ask(place, _api(place, "paths-info"), form={"paths": place.inner})
                self._remember(place, json_of(place, answer, list))
            return self._files.get(path)
        return None

    def files(self, folder: str, *, recursive: bool) -> list[File]:
        self._require_readable(place := self._place(folder))
        entries = [each for each in _tree(place, recursive) if each["path"] != place.inner]
        if not entries:
            raise FileNotFoundError(errno.ENOENT, "Not in the repository", folder)
        return self._remember(place, entries)

    def open(self, path: str) -> BinaryIO:
        if not (file := self.file(path)):
            raise FileNotFoundError(errno.ENOENT, "Not in the repository", path)
        place = self._place(file.path)

        def fetch(start: int, end: int) -> bytes:
            headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            return ask(place, _content(place), headers=headers).content

        return ranged_stream(file.path, file.size, fetch)

    def read(self, path: str) -> bytes:
        """One request, since the size is not needed."""
        place = self._place(path)
        return ask(place, _content(place)).content

    def _place(self, path: str) -> HubPath:
        if not (place := parse(path)):
            raise FileNotFoundError(errno.ENOENT, "Not a path in a repository", path)
        return replace(place, revision=self._commit(place))

    def _commit(self, place: HubPath) -> str:
        if COMMIT.fullmatch(revision := place.revision or "main"):
            return revision
        with self._resolving:
            if (key := (place.repo, revision)) not in self._commits:
                answer = ask(place, _api(replace(place, revision=revision), "revision") + "?expand=sha")
                if not COMMIT.fullmatch(commit := str(json_of(place, answer, dict).get("sha"))):
                    raise unreachable(place, "the answer names no commit")
                self._commits[key] = commit
            return self._commits[key]

    def _require_readable(self, place: HubPath) -> None:
        """Anyone may list a gated dataset, so without this it would be refused only once a run reads it."""
        if place.repo not in self._readable:
            ask(place, f"api/datasets/{place.repo}/auth-check", is_optional=True)
            self._readable.add(place.repo)

    def _remember(self, place: HubPath, entries: list[Mapping[str, Any]]) -> list[File]:
        root = replace(place, rest="/").at(place.revision)
        files = [
            remote_file(root + each["path"], each["size"], (each.get("lfs") or each).get("oid"))
            for each in entries
            if each["type"] == "file"
        ]
        self._files.update({file.path: file for file in files})
        return files


def _tree(place: HubPath, recursive: bool) -> Iterator[Mapping[str, Any]]:
    route = f"{_api(place, 'tree')}/{quote(place.inner, safe='', errors='replace')}".rstrip("/")
    query = f"recursive={str(recursive).lower()}"
    while query:
        page = ask(place, f"{route}?{query}")
        yield from json_of(place, page, list)
        # Only the query, since a mirror's link may lead to another host, which must not get the token.
        query = urlsplit(page.links.get("next", {}).get("url", "")).query


def _api(place: HubPath, action: str) -> str:
    return f"api/datasets/{place.repo}/{action}/{quote(place.revision, safe='')}"


def _content(place: HubPath) -> str:
    return f"datasets/{place.repo}/resolve/{place.revision}/{quote(place.inner, errors='replace')}"
