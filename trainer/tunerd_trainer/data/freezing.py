"""Scans a dataset for a revision. Of a streamed one, it scans only the first shards, and freezes the list of all."""

from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from tunerd_proto.text import counted
from tunerd_proto.v1 import DatasetSpec, RunSpec
from tunerd_trainer.core.files import key_of
from tunerd_trainer.core.threads import map_ahead
from tunerd_trainer.data.comparison import USE_KEYS
from tunerd_trainer.data.images import PREPROCESSING_VERSION
from tunerd_trainer.data.scan_cache import remembered
from tunerd_trainer.data.scanner import ScannedDataset, Scanner, with_sample_notes
from tunerd_trainer.data.shard_sets import FIRST_SAMPLES, Shard, ShardSet, group_of, version_of
from tunerd_trainer.data.sources.listing import Listing, list_dataset, listing_errors, listing_of
from tunerd_trainer.data.sources.shard_counts import count_samples, indexed_counts, recorded_count
from tunerd_trainer.data.sources.shards import list_shard
from tunerd_trainer.storage.interface import File, without_upload
from tunerd_trainer.storage.paths import Storage

COUNTING_THREADS = 16


@dataclass(frozen=True)
class Streaming:
    """What a run needs of its streamed datasets."""

    held_out: int = 0  # The images that a split will take from the first shards.
    needs_exact_count: bool = False  # The run's length is in epochs.
    never: Collection[str] = ()  # The paths that an earlier revision read whole, so that its order can go on.

    @classmethod
    def of(cls, spec: RunSpec, *, is_first: bool = False, never: Collection[str] = ()) -> "Streaming":
        """Epochs are counted over the run's first datasets alone."""
        return cls(int(spec.validation.split), is_first and spec.HasField("epochs"), never)


def scan_or_freeze(scanner: Scanner, dataset: DatasetSpec, index: int, streaming: Streaming) -> ScannedDataset:
    storage, field = Storage(scanner.cache, scanner.allowed), f"datasets[{index}]"
    may_stream = dataset.stream or without_upload(dataset.path) not in streaming.never
    listing = list_dataset(storage, dataset, field, may_stream=may_stream)
    if not listing.shards:
        return with_sample_notes(scanner.scan_listing(storage, listing, dataset, field, index))
    with listing_errors(dataset, field):
        return with_sample_notes(_frozen(scanner, storage, listing, dataset, index, streaming))


def scan_shard(scanner: Scanner, storage: Storage, shard: File, dataset: DatasetSpec, index: int) -> ScannedDataset:
    own, field = copy(dataset), f"datasets[{index}]"
    own.path = shard.path  # The scan's cache has a file for each path.
    return scanner.scan_listing(storage, listing_of(list(list_shard(storage, shard, own, field))), own, field, index)


def _frozen(
    scanner: Scanner, storage: Storage, listing: Listing, dataset: DatasetSpec, index: int, streaming: Streaming
) -> ScannedDataset:
    files, first = listing.shards, list[ScannedDataset]()
    seen = 0
    while len(first) < len(files) and seen < max(FIRST_SAMPLES, 2 * streaming.held_out):
        first.append(scanned := scan_shard(scanner, storage, files[len(first)], dataset, index))
        seen += len(scanned.samples) + len(scanned.skips)
    rest = _counts(scanner, storage, files, first, is_exact=streaming.needs_exact_count)
    per_byte = seen / max(1, sum(file.size for file in files[: len(first)]))
    guessed = (
        round(file.size * per_byte) if count is None else count
        for file, count in zip(files[len(first) :], rest, strict=True)
    )
    counts = [*(len(each.samples) for each in first), *guessed]
    versions, settings = (
        map_ahead(partial(version_of, storage), files, COUNTING_THREADS),
        _settings(scanner, dataset, index),
    )
    shards = (
        Shard(file.path, file.size, version, count, key_of(settings, file.path, version, file.stamp))
        for file, version, count in zip(scanner.reporter.track("count shards", files), versions, counts, strict=True)
    )
    streamed = ShardSet(index, group_of(dataset), tuple(shards), is_estimate=None in rest)
    notes = [*_notes(streamed, len(first)), *listing.notes, *(note for each in first for note in each.notes)]
    samples, skips = [one for each in first for one in each.samples], [one for each in first for one in each.skips]
    return replace(
        first[0], dataset=dataset, samples=samples, skips=skips, notes=[*dict.fromkeys(notes)], streamed=streamed
    )


def _counts(
    scanner: Scanner, storage: Storage, files: Sequence[File], first: Sequence[ScannedDataset], *, is_exact: bool
) -> list[int | None]:
    """For the shards after the `first`. Records are believed only if they are right about the first shard."""
    indexed = indexed_counts(storage, files)

    def recorded(file: File) -> int | None:
        return indexed[file.path] if file.path in indexed else recorded_count(storage, file)

    def count(file: File) -> int | None:
        known = recorded(file) if has_records else None
        return count_samples(storage, file) if known is None and is_exact else known

    def find(positions: list[int]) -> Iterator[int | None]:
        found = map_ahead(count, (rest[position] for position in positions), COUNTING_THREADS)
        return (each for _, each in zip(scanner.reporter.track("count shards", positions), found, strict=True))

    rest, of_first = files[len(first) :], recorded(files[0])
    has_records = of_first is not None and 0 <= of_first - len(first[0].samples) <= len(first[0].skips)
    has_records |= files[0].name.endswith(".parquet")
    if not has_records and not is_exact:
        return [None] * len(rest)
    return remembered(
        scanner.cache, ("shard counts", without_upload(files[0].path)), [each.stamp for each in rest], find
    )


def _settings(scanner: Scanner, dataset: DatasetSpec, index: int) -> str:
    """All but the shard that decides a shard's scan."""
    unused = ("path", "stream", "shard_group", "max_skipped", *USE_KEYS)
    values = [(key.name, value) for key, value in dataset.ListFields() if key.name not in unused]
    return key_of(index, values, scanner.layout.canvas, PREPROCESSING_VERSION)


def _notes(streamed: ShardSet, scanned: int) -> Iterator[str]:
    shards = counted(len(streamed.shards), "shard")
    yield (
        f"The dataset is streamed from {shards}, which must not change until the run ends. "
        f"The counts of skipped images, the buckets, a split and the scores come from the first {scanned:,}."
    )
    if streamed.is_estimate:
        yield "The number of images is estimated from the shards' sizes. A length in `epochs` would have them counted."
