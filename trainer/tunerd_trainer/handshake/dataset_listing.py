"""Lists a spec's datasets. Decodes no image."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunerd_proto.dataset_files import READ_ARCHIVE, TABLE_SUFFIXES, role_folders
from tunerd_proto.internal import DatasetListing
from tunerd_proto.shard_patterns import is_pattern
from tunerd_proto.v1 import DatasetRevision, DatasetSpec, RunSpec
from tunerd_trainer.core.buckets import CROP_PLACES
from tunerd_trainer.core.clips import RANDOM_STARTS
from tunerd_trainer.core.journal import MAX_STEPS
from tunerd_trainer.core.text import MAX_CAPTION_FILE
from tunerd_trainer.data.mixing import epoch_counts
from tunerd_trainer.data.shard_sets import Shard, ShardSet, copy_bytes, group_of
from tunerd_trainer.data.sources.captions import placeholder_problems
from tunerd_trainer.data.sources.entries import Entry
from tunerd_trainer.data.sources.listing import Listing, list_dataset, skip_problems
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage.allowed import AllowedPaths
from tunerd_trainer.storage.interface import File
from tunerd_trainer.storage.local import few_names
from tunerd_trainer.storage.paths import Storage

QUICK_FILES = 1000
SAMPLED_CAPTIONS = 100


def full_listing(spec: RunSpec, storage: Storage) -> DatasetListing:
    return _list(_datasets_of(spec), storage)


def quick_listing(spec: RunSpec, allowed: AllowedPaths) -> DatasetListing:
    """Lists only the datasets that take milliseconds and little memory: small local folders with no table."""
    datasets = _datasets_of(spec)
    quick = {field: each for field, each in datasets.items() if _is_quick(each, allowed)}
    found = _list(quick, Storage(Path(os.devnull), allowed))  # It reads no upload, so needs no cache.
    found.partial = len(quick) < len(datasets) or bool(spec.export.path or spec.validation.edits)
    return found


def _datasets_of(spec: RunSpec) -> dict[str, DatasetSpec]:
    lists = {"datasets": spec.datasets, "validation.datasets": spec.validation.datasets}
    return {f"{key}[{index}]": each for key, datasets in lists.items() for index, each in enumerate(datasets)}


def _is_quick(dataset: DatasetSpec, allowed: AllowedPaths) -> bool:
    if dataset.generate:
        return True
    if not (path := dataset.path).startswith("/") or "\0" in path or role_folders(dataset) or is_pattern(path):
        return False
    if not allowed.allows(path):  # It is refused at once, so that the answer tells nothing of what is there.
        return True
    if os.path.isfile(path) or READ_ARCHIVE.search(path):  # noqa: PTH113
        return False
    names = few_names(path, QUICK_FILES)
    return names is not None and not any(name.lower().endswith((*TABLE_SUFFIXES, ".tar")) for name in names)


def _list(datasets: dict[str, DatasetSpec], storage: Storage) -> DatasetListing:
    found, streamed = DatasetListing(), list[ShardSet]()
    for field, dataset in datasets.items():
        if dataset.generate:
            _count_generated(dataset, found)
            continue
        try:
            listing = list_dataset(storage, dataset, field, may_stream=field.startswith("datasets"))
        except ProblemError as error:
            found.problems.extend(error.problems)
            continue
        found.problems.extend(skip_problems(dataset, field, len(listing.entries), listing.skips))
        images = listing.estimated_images or len(listing.entries)
        starts = RANDOM_STARTS if dataset.clip_start == "random" else 1
        found.latents += images * (CROP_PLACES if dataset.crop == "random" else 1) * (1 + dataset.flip) * starts
        captions, distinct = _sample_captions(listing.entries, storage)
        found.problems.extend(placeholder_problems(captions, dataset, field))
        found.caption_bytes = max(
            found.caption_bytes, sum(len(each.encode(errors="replace")) for each in captions) // max(1, len(captions))
        )
        found.images += images
        found.captions += images if listing.shards and distinct > 1 else distinct
        if not field.startswith("datasets"):
            found.held_out += images
            continue
        if listing.shards:
            streamed.append(_estimated_set(listing, dataset, len(found.pass_samples)))
        samples = listing.estimated_images or sum(entry.repeats for entry in listing.entries)
        found.pass_samples.append(min(samples, MAX_STEPS))
        found.splittable += 0 if dataset.prior_preservation else max(0, images - 1)
    found.shards = sum(len(each.shards) for each in streamed)
    if streamed and not found.problems:
        trained = [each for field, each in datasets.items() if field.startswith("datasets")]
        counts = epoch_counts(DatasetRevision(datasets=trained, pass_samples=found.pass_samples))
        found.shard_copy_bytes = copy_bytes(streamed, counts)
    return found


def _estimated_set(listing: Listing, dataset: DatasetSpec, index: int) -> ShardSet:
    per_byte = listing.estimated_images / sum(file.size for file in listing.shards)
    shards = (Shard(file.path, file.size, "", round(file.size * per_byte)) for file in listing.shards)
    return ShardSet(index, group_of(dataset), tuple(shards))


def _count_generated(dataset: DatasetSpec, found: DatasetListing) -> None:
    count = max(dataset.generate, 0)  # Another check refuses a negative number.
    found.images, found.captions = found.images + count, found.captions + 1
    found.latents += count * (1 + dataset.flip)
    found.pass_samples.append(count)


def _sample_captions(entries: Sequence[Entry], storage: Storage) -> tuple[set[str], int]:
    """Some of the captions, and about how many distinct ones there are in all.

    Reads a sample of the caption files. The share that occurs only once there estimates the share of new ones.
    """
    known = {caption for entry in entries if not isinstance(entry.captions, File) for caption in entry.captions}
    files = list(dict.fromkeys(entry.captions for entry in entries if isinstance(entry.captions, File)))
    sample, seen = files[:: len(files) // SAMPLED_CAPTIONS + 1], Counter[str]()
    for file in sample:
        with suppress(OSError, ProblemError):
            seen[storage.read(file.path).strip().decode("latin-1") if file.size <= MAX_CAPTION_FILE else ""] += 1
    singletons = sum(count == 1 for count in seen.values())
    return {*known, *seen}, len(known) + len(seen) + (len(files) - len(sample)) * singletons // max(1, len(sample))
