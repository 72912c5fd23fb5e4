"""Copies of the shards that a run is reading from an object store, so that each is fetched once for all its windows."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import BinaryIO

from tunerd_trainer.core.files import key_of, writing
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.threads import map_ahead
from tunerd_trainer.data.shard_sets import Shard, ShardSet, version_of
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import AllowedPaths
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage, is_remote
from tunerd_trainer.storage.remote import RANGE_BYTES

FETCHING_THREADS = 4


class ShardCopies(Storage):
    """Reads a shard from its copy in `folder` if it has one. A shard on a file system is always read in place."""

    def __init__(self, cache: Path, allowed: AllowedPaths, folder: Path, streamed: Sequence[ShardSet]) -> None:
        super().__init__(cache, allowed)
        self._folder, self._source = folder, Storage(cache, allowed)
        self.shards = {shard.path: shard for each in streamed for shard in each.shards}

    def file(self, path: str) -> File | None:
        """A shard has no stamp, so that the cache does not also keep its scan."""
        return File(path, self.shards[path].size, "") if path in self.shards else super().file(path)

    def open(self, path: str) -> BinaryIO:
        with suppress(KeyError, FileNotFoundError):
            return self._copy_of(self.shards[path]).open("rb")
        return super().open(path)

    def lacking(self, shards: Iterable[Shard]) -> list[Shard]:
        return [shard for shard in shards if is_remote(shard.path) and not self._copy_of(shard).exists()]

    def fetch(self, shards: Collection[Shard], reporter: Reporter) -> None:
        """Makes the shards ready to read. Raises if one has changed or gone."""
        self.require_unchanged(shards)
        lacking, counting, done = self.lacking(shards), Lock(), 0

        def fetch_one(shard: Shard) -> None:
            nonlocal done
            with writing(self._copy_of(shard)) as copy:
                try:
                    with self._source.open(shard.path) as stream:
                        while chunk := stream.read(RANGE_BYTES):
                            copy.write(chunk)
                            with counting:
                                reporter.progress("fetch shards", done := done + len(chunk), total)
                finally:  # If the shard was replaced meanwhile, that is the cause of any error.
                    self._require_unchanged(shard)

        if total := sum(shard.size for shard in lacking):
            reporter.progress("fetch shards", 0, total)
        list(map_ahead(fetch_one, lacking, FETCHING_THREADS))

    def require_unchanged(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if not self._copy_of(shard).exists():
                self._require_unchanged(shard)

    def remove(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self._copy_of(shard).unlink(missing_ok=True)

    def keep_only(self, shards: Iterable[Shard]) -> None:
        for path in set(self._folder.glob("*")) - set(map(self._copy_of, shards)):
            path.unlink(missing_ok=True)

    def _copy_of(self, shard: Shard) -> Path:
        return self._folder / key_of(shard.path, shard.version)

    def _require_unchanged(self, shard: Shard) -> None:
        try:
            if not (file := self._source.file(shard.path)):
                raise _changed(shard, "has been removed")
            if version_of(self._source, file) != shard.version:
                raise _changed(shard, "has changed")
        except OSError as error:
            raise _changed(shard, f"has become unreadable ({error.strerror})") from error


def _changed(shard: Shard, how: str) -> ProblemError:
    reason = f"The shard {printable(shard.path)} {how} since the dataset was scanned."
    fix = (
        "Restore it or swap the run to the dataset as it is now, and resume. Repeating `tunerd train` does the latter."
    )
    return refusal("SOURCE_CHANGED", reason, fix)
