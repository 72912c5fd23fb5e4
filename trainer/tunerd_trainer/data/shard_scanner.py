"""Scans each streamed shard when a plan first asks for it, within the cache space that a window has."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.freezing import scan_shard
from tunerd_trainer.data.manifest import Manifest
from tunerd_trainer.data.samples import Sample
from tunerd_trainer.data.scan_notes import report_skips
from tunerd_trainer.data.scanner import Scanner
from tunerd_trainer.data.selection import excluding
from tunerd_trainer.data.shard_copies import ShardCopies
from tunerd_trainer.data.shard_scans import ShardScans
from tunerd_trainer.data.shard_sets import Shard, ShardSet
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.interface import File, printable


class NoRoomError(Exception):
    def __init__(self, needed_bytes: int) -> None:
        super().__init__(needed_bytes)
        self.needed_bytes = needed_bytes  # For all that would then be fetched.


class ShardScanner(ShardScans):
    def __init__(
        self,
        folder: Path,
        held_out_sha256: str,
        held_out: Sequence[Sample],
        datasets: Sequence[DatasetSpec],
        scanner: Scanner,
        copies: ShardCopies,
    ) -> None:
        super().__init__(folder, held_out_sha256)
        self._held_out_samples, self._datasets, self._copies = held_out, datasets, copies
        self._reporter = scanner.reporter
        self._scanner = replace(scanner, reporter=Reporter(lambda report: self._reporter.idle()))
        self._usable, self._skipped = Counter[int](), Counter[int]()
        self._fetched: set[Shard] = set()
        self.opened: set[Shard] = set()  # The plan has used their samples.
        self.room_bytes = math.inf  # For all that is fetched.

    @property
    def fetched_bytes(self) -> int:
        return sum(shard.size for shard in self._fetched)

    @property
    def skipped(self) -> int:
        return self._skipped.total()

    def usable(self, streamed: ShardSet, shards: Sequence[Shard]) -> list[int]:
        stored = {shard: self.summary(shard) for shard in shards}
        self._scan(streamed, [shard for shard in shards if not stored[shard]])
        summaries = [stored[shard] or self._required_summary(shard) for shard in shards]
        self._usable[streamed.dataset] += sum(each.usable for each in summaries)
        self._skipped[streamed.dataset] += sum(each.skipped for each in summaries)
        self._require_mostly_usable(streamed.dataset)
        return [each.usable for each in summaries]

    def manifest(self, streamed: ShardSet, shard: Shard) -> Manifest:
        self.opened.add(shard)
        with suppress(ProblemError):
            return super().manifest(streamed, shard)
        self._scan(streamed, [shard])
        return super().manifest(streamed, shard)

    def fetch(self, shards: Collection[Shard]) -> None:
        """Shards that were only counted, on the way to a later step, first give up their space."""
        self._copies.remove(self._fetched - self.opened)
        self._fetched &= self.opened
        lacking = self._copies.lacking(shards)
        if (needed := self.fetched_bytes + sum(shard.size for shard in lacking)) > self.room_bytes:
            raise NoRoomError(needed)
        self._fetched.update(lacking)
        self._copies.fetch(shards, self._reporter)

    def _scan(self, streamed: ShardSet, shards: Sequence[Shard]) -> None:
        if shards:
            self.fetch(shards)
        for shard in self._reporter.track("scan shards", shards):
            file, dataset = File(shard.path, shard.size, ""), self._datasets[streamed.dataset]
            try:
                scanned = scan_shard(self._scanner, self._copies, file, dataset, streamed.dataset)
            finally:  # Otherwise a shard that changed meanwhile would be stored as damaged.
                self._copies.require_unchanged([shard])
            report_skips(scanned.skips, self._reporter)
            self.write(shard, excluding(self._held_out_samples, scanned.samples), len(scanned.skips))

    def _require_mostly_usable(self, index: int) -> None:
        dataset, skipped, total = (
            self._datasets[index],
            self._skipped[index],
            self._usable[index] + self._skipped[index],
        )
        if skipped > dataset.max_skipped * total:
            reason = (
                f"{skipped:,} of the {total:,} images that were read from {printable(dataset.path)} cannot be used."
            )
            fix = (
                "The run's log names them. To train on the rest, swap to the dataset with `max_skipped: 1`, and resume."
            )
            raise refusal("DATASET_UNUSABLE", reason, fix, field=f"datasets[{index}].path")
