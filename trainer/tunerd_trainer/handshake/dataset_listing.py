"""Lists a spec's datasets and checks that its export path is writable. Decodes no image."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tunerd_proto.dataset_files import TABLE_SUFFIXES, role_folders
from tunerd_proto.internal import DatasetListing
from tunerd_proto.v1 import DatasetSpec, Problem, RunSpec
from tunerd_trainer.core.buckets import CROP_PLACES
from tunerd_trainer.core.journal import MAX_STEPS
from tunerd_trainer.core.text import MAX_CAPTION_FILE
from tunerd_trainer.data.images import decode
from tunerd_trainer.data.sources.captions import placeholder_problems
from tunerd_trainer.data.sources.entries import Entry
from tunerd_trainer.data.sources.listing import list_dataset, skip_problems
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.spec.exports import export_taken
from tunerd_trainer.storage import hub, s3
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths
from tunerd_trainer.storage.interface import HUB_SCHEME, File, printable
from tunerd_trainer.storage.local import few_names
from tunerd_trainer.storage.paths import Storage

QUICK_FILES = 1000
SAMPLED_CAPTIONS = 100
# Every export has one of these.
EXPORTED = ("pytorch_lora_weights.safetensors", "model_index.json", "config.json", "README.md")


def list_datasets(
    spec: RunSpec, cache: Path, allowed: AllowedPaths = ANYWHERE, *, has_exported: bool = False
) -> DatasetListing:
    found = _list(_datasets_of(spec), Storage(cache, allowed))
    found.problems.extend(_unusable_edit_references(spec, Storage(cache, allowed)))
    try:
        if spec.export.path:
            allowed.require(spec.export.path)
        if spec.export.path.startswith(s3.SCHEME):
            (remote := s3.S3()).try_writing(folder := spec.export.path.rstrip("/"))
            urls = [] if spec.export.force or has_exported else [f"{folder}/{name}" for name in EXPORTED]
            found.problems.extend([export_taken(url) for url in urls if remote.marked_sha256(url) is not None][:1])
        if spec.export.path.startswith(HUB_SCHEME):
            hub.try_pushing(spec.export.path)
    except ProblemError as error:
        found.problems.extend(error.problems)
        found.problems[-1].field = "export.path"
    return found


def quick_listing(spec: RunSpec, allowed: AllowedPaths) -> DatasetListing:
    """Lists only the datasets that take milliseconds and little memory: small local folders with no table."""
    datasets = _datasets_of(spec)
    quick = {field: each for field, each in datasets.items() if _is_quick(each.path) and not role_folders(each)}
    found = _list(quick, Storage(Path(os.devnull), allowed))  # It reads no upload, so needs no cache.
    found.partial = len(quick) < len(datasets) or bool(spec.export.path or spec.validation.edits)
    return found


def _unusable_edit_references(spec: RunSpec, storage: Storage) -> Iterator[Problem]:
    for index, edit in enumerate(spec.validation.edits):
        field = f"validation.edits[{index}].references"
        for path in edit.references:
            try:
                if storage.file(path):
                    decode(path, storage.read(path))
                    continue
            except ValueError as error:
                reason, fix = f"{printable(path)} cannot be used: {error}.", "Give an image file."
                yield Problem(code="DATASET_UNREADABLE", field=field, reason=reason, fix=fix)
                continue
            except ProblemError as error:
                yield from (
                    Problem(code=each.code, field=field, reason=each.reason, fix=each.fix) for each in error.problems
                )
                continue
            except OSError:
                pass
            fix = "Give an image file. To send one to a daemon on another machine, add --upload."
            yield Problem(code="DATASET_NOT_FOUND", field=field, reason=f"{printable(path)} is not a file.", fix=fix)


def _datasets_of(spec: RunSpec) -> dict[str, DatasetSpec]:
    lists = {"datasets": spec.datasets, "validation.datasets": spec.validation.datasets}
    return {f"{key}[{index}]": each for key, datasets in lists.items() for index, each in enumerate(datasets)}


def _is_quick(path: str) -> bool:
    if not path.startswith("/") or "\0" in path or os.path.isfile(path):  # noqa: PTH113
        return False
    names = few_names(path, QUICK_FILES)
    return names is not None and not any(name.lower().endswith(TABLE_SUFFIXES) for name in names)


def _list(datasets: dict[str, DatasetSpec], storage: Storage) -> DatasetListing:
    found = DatasetListing()
    for field, dataset in datasets.items():
        try:
            listing = list_dataset(storage, dataset, field)
        except ProblemError as error:
            found.problems.extend(error.problems)
            continue
        found.problems.extend(skip_problems(dataset, field, len(listing.entries), listing.skips))
        found.latents += len(listing.entries) * (CROP_PLACES if dataset.crop == "random" else 1) * (1 + dataset.flip)
        captions, distinct = _sample_captions(listing.entries, storage)
        found.problems.extend(placeholder_problems(captions, dataset, field))
        found.caption_bytes = max(
            found.caption_bytes, sum(len(each.encode(errors="replace")) for each in captions) // max(1, len(captions))
        )
        found.images, found.captions = found.images + len(listing.entries), found.captions + distinct
        if field.startswith("datasets"):
            found.pass_samples.append(min(sum(entry.repeats for entry in listing.entries), MAX_STEPS))
            found.splittable += 0 if dataset.prior_preservation else max(0, len(listing.entries) - 1)
    return found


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
