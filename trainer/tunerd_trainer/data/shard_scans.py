"""The scans of streamed shards. Each is made once and kept with the run, so every replay skips the same samples."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tunerd_trainer.core.files import key_of, write_file
from tunerd_trainer.data.manifest import Manifest, write_manifest
from tunerd_trainer.data.samples import Sample
from tunerd_trainer.data.shard_sets import Shard, ShardSet
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.interface import printable


class ShardSummary(NamedTuple):
    path: str
    usable: int
    skipped: int
    manifest_sha256: str


class ShardScans:
    """Reads the scans that exist. `held_out` is the checksum of the manifest of the images that they leave out."""

    def __init__(self, folder: Path, held_out: str = "") -> None:
        self._folder, self._held_out = folder, held_out

    def usable(self, streamed: ShardSet, shards: Sequence[Shard]) -> list[int]:
        return [self._required_summary(shard).usable for shard in shards]

    def manifest(self, streamed: ShardSet, shard: Shard) -> Manifest:
        try:
            return Manifest(self._file(shard, "arrow"), self._required_summary(shard).manifest_sha256)
        except ProblemError as error:
            if error.problems[0].code != "MANIFEST_DAMAGED":
                raise
            raise _lost(shard) from error

    def summary(self, shard: Shard) -> ShardSummary | None:
        with suppress(OSError, ValueError, TypeError):
            return ShardSummary(**json.loads(self._file(shard, "json").read_bytes()))
        return None

    def write(self, shard: Shard, samples: Sequence[Sample], skipped: int) -> None:
        """The summary comes last, so a scan that has one is whole."""
        summary = ShardSummary(shard.path, len(samples), skipped, write_manifest(self._file(shard, "arrow"), samples))
        write_file(self._file(shard, "json"), json.dumps(summary._asdict()).encode())

    def _required_summary(self, shard: Shard) -> ShardSummary:
        if not (summary := self.summary(shard)):
            raise _lost(shard)
        return summary

    def _file(self, shard: Shard, suffix: str) -> Path:
        return self._folder / f"{key_of(shard.scan_key, self._held_out)}.{suffix}"


def _lost(shard: Shard) -> ProblemError:
    """The next attempt scans the shard again."""
    return refusal("CACHE_DAMAGED", f"The run's scan of {printable(shard.path)} is damaged or missing.", "Try again.")
