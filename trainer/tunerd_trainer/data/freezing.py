"""Scans a dataset for a revision. Of a streamed one, it scans only the first shards, and freezes the list of all."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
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
from tunerd_trainer.data.sources.entries import first_few
from tunerd_trainer.data.sources.listing import Listing, list_dataset, listing_errors, listing_of
from tunerd_trainer.data.sources.shard_counts import (
    count_samples,
    index_files,
    indexed_counts,
    record_of,
    recorded_count,
)
from tunerd_trainer.data.sources.shards import list_shard
from tunerd_trainer.storage.interface import File, without_upload
from tunerd_trainer.storage.paths import Storage

THREADS = 16  # They mostly wait for an object store.


@dataclass(frozen=True)
class Streaming:
    """What a run needs of its streamed datasets."""

    held_out: int  # The images that a split will take from the first shards.
    needs_exact_count: bool  # The run's length is in epochs.
    # By path, whether an earlier revision streamed it. That stays so, for its order to go on and to compare with it.
    earlier: Mapping[str, bool]

    @classmethod
    def of(cls, spec: RunSpec, *, is_first: bool = False, earlier: Mapping[str, bool] = {}) -> "Streaming":
        """Epochs are counted over the run's first datasets alone."""
        return cls(int(spec.validation.split), is_first and spec.HasField("epochs"), earlier)


def scan_or_freeze(scanner: Scanner, dataset: DatasetSpec, index: int, streaming: Streaming) -> ScannedDataset:
    storage, field, listed = Storage(scanner.cache, scanner.allowed), f"datasets[{index}]", copy(dataset)
    if not dataset.HasField("stream") and (path := without_upload(dataset.path)) in streaming.earlier:
        listed.stream = streaming.earlier[path]
    listing = list_dataset(storage, listed, field, may_stream=True)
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
    files, first, seen = listing.shards, list[ScannedDataset](), 0
    while len(first) < len(files) and seen < max(FIRST_SAMPLES, 2 * streaming.held_out):
        first.append(scanned := scan_shard(scanner, storage, files[len(first)], dataset, index))
        seen += len(scanned.samples) + len(scanned.skips)
    samples, skips = [one for each in first for one in each.samples], [one for each in first for one in each.skips]
    indexed, is_exact = _believed_index(storage, files, first[0]), streaming.needs_exact_count and bool(samples)
    known = _counts(scanner, storage, files, first, indexed, is_exact=is_exact)
    per_byte = len(samples) / max(1, sum(file.size for file in files[: len(first)]))
    versions, settings = map_ahead(partial(version_of, storage), files, THREADS), _settings(scanner, dataset, index)
    shards = []
    for file, version, count in zip(scanner.reporter.track("count shards", files), versions, known, strict=True):
        count = round(file.size * per_byte) if count is None else count
        shards.append(Shard(file.path, file.size, version, count, key_of(settings, file.path, version, file.stamp)))
    streamed = ShardSet(index, group_of(dataset), tuple(shards), is_estimate=None in known)
    notes = [*_notes(streamed, len(first)), *listing.notes, *(note for each in first for note in each.notes)]
    if indexed is None and (unused := [file.name for file in index_files(storage, files)]):
        notes.insert(1, f"Ignored, since it does not have the first shard's true count as JSON: {first_few(unused)}.")
    return ScannedDataset(dataset, first[0].field, samples, skips, list(dict.fromkeys(notes)), streamed)


def _believed_index(storage: Storage, files: Sequence[File], first: ScannedDataset) -> dict[str, int] | None:
    """The counts in index files. None if neither those nor the shards' own records are right about the first shard."""
    indexed = indexed_counts(storage, files)
    recorded = indexed.get(files[0].path, recorded_count(storage, files[0]))
    return indexed if recorded is not None and 0 <= recorded - len(first.samples) <= len(first.skips) else None


def _counts(
    scanner: Scanner,
    storage: Storage,
    files: Sequence[File],
    first: Sequence[ScannedDataset],
    indexed: Mapping[str, int] | None,
    *,
    is_exact: bool,
) -> list[int | None]:
    """Each shard's samples, where they are known."""
    has_records, scanned = indexed is not None, zip(files, first, strict=False)
    known: dict[str, int | None] = {**(indexed or {}), **{file.path: len(each.samples) for file, each in scanned}}
    unknown = [file for file in files if file.path not in known]

    def count(file: File) -> int | None:
        recorded = recorded_count(storage, file) if has_records else None
        return count_samples(storage, file) if recorded is None and is_exact else recorded

    def key_for(file: File) -> str:
        record = record_of(storage, file) if has_records else None
        return file.stamp and (record or file).stamp and f"{file.stamp} {record and record.stamp}"

    def find(positions: list[int]) -> Iterator[int | None]:
        found = map_ahead(count, (unknown[position] for position in positions), THREADS)
        return (each for _, each in zip(scanner.reporter.track("count shards", positions), found, strict=True))

    if has_records or is_exact:
        counts = remembered(scanner.cache, ("counts", without_upload(files[0].path)), list(map(key_for, unknown)), find)
        known |= {file.path: count for file, count in zip(unknown, counts, strict=True)}
    return [known.get(file.path) for file in files]


def _settings(scanner: Scanner, dataset: DatasetSpec, index: int) -> str:
    """All but the shard that decides a shard's scan."""
    unused = ("path", "stream", "shard_group", "max_skipped", *USE_KEYS)
    values = [(key.name, value) for key, value in dataset.ListFields() if key.name not in unused]
    return key_of(index, values, scanner.layout.canvas, PREPROCESSING_VERSION)


def _notes(streamed: ShardSet, scanned: int) -> Iterator[str]:
    yield (
        f"The dataset is streamed from {counted(len(streamed.shards), 'shard')}, which must not change until the run "
        f"ends. Only {scanned:,} of them {'is' if scanned == 1 else 'are'} read ahead, for the split, the scores, and "
        "the counts of buckets, skipped images and truncated captions."
    )
    if streamed.is_estimate:
        yield "The number of images is estimated from the shards' sizes. A length in `epochs` would have them counted."
    if empty := [shard.path.rpartition("/")[2] for shard in streamed.shards if not shard.samples]:
        yield f"Shards in which no usable sample was found: {first_few(empty)}."
