"""Protects cache files that are in use from pruning. A file's modification time records when it was last used."""

import fcntl
import json
import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from tunerd_proto.dataset_files import paths_of
from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import CachePart, DatasetSpec, RunSpec
from tunerd_trainer.core.files import key_of, write_file
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage import uploads

LATENTS, TEXTS, SCANS, SHARDS = "latents", "texts", "scans", "shards"
ENCODING_KINDS = (LATENTS, TEXTS, SHARDS)  # Room is set aside for these before they are written.
MODELS = "models"  # A tenant's cache also has its downloads from the Hub.
TENANT_PREFIX = "@"  # A tenant's runs and cache are in folders such as @vision, within the admin's.
# New files are never pruned: an upload precedes the run that uses it, and a file being written has no owner yet.
GRACE_NANOSECONDS = 3600 * 10**9
SAMPLED_ENTRIES = 200


def encoding_bytes(parts: Iterable[CachePart]) -> int:
    return sum(part.size_bytes for part in parts if part.kind in ENCODING_KINDS)


def mark_used(path: Path) -> bool:
    """Returns False if the file is missing. Uses this machine's clock, since a file server's may differ."""
    try:
        os.utime(path, ns=(now := time.time_ns(), now))
    except FileNotFoundError:
        return False
    except PermissionError:  # The file belongs to another user of a shared cache.
        return path.exists()
    return True


def mark_droppable(path: Path) -> None:
    """The file is then pruned before all others, as soon as no run needs it."""
    with suppress(FileNotFoundError, PermissionError):
        os.utime(path, ns=(0, 0))


def shard_copies_folder(cache: Path, run_folder: str | Path) -> Path:
    """Has a folder for each of the run's revisions."""
    return cache / SHARDS / key_of(run_folder)[:16]


@contextmanager
def cache_lock(cache: Path, *, to_remove: bool = False) -> Iterator[None]:
    """Held while files are marked or removed, so that no file is pruned between being found and being marked."""
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if to_remove else fcntl.LOCK_SH)
        yield


def uploads_of(recipe: Recipe, coming: Iterable[DatasetSpec], cache: Path) -> Iterator[Path]:
    """The uploaded files of a run's datasets, and of those in `coming`, its swaps that are not yet prepared."""
    scanned = (dataset for change in recipe.journal.changes for dataset in change.revision.datasets)
    datasets = (*recipe.spec.datasets, *recipe.spec.validation.datasets, *scanned, *coming)
    edited = (path for edit in recipe.spec.validation.edits for path in edit.references)
    for path in {*(path for dataset in datasets for path in paths_of(dataset).values()), *edited}:
        if path.startswith(uploads.SCHEME):
            with suppress(ProblemError):  # The upload was already removed.
                yield from uploads.Uploads(cache).stored_for(path)


def note_cached(spec: RunSpec, cache: Path, entries: Collection[Path]) -> None:
    """Records a sample of a run's entries, from which a check estimates how much of the same data is cached."""
    sampled = islice(entries, 0, None, len(entries) // SAMPLED_ENTRIES + 1)
    sample = sorted(entry.relative_to(cache).as_posix() for entry in sampled)
    with suppress(OSError):
        write_file(_note_of(spec, cache), json.dumps([len(entries), sample]).encode(), durable=False)


def bytes_cached_for(spec: RunSpec, cache: Path) -> int:
    """An estimate, since an entry's name is known only once its image has been read."""
    size = 0
    with suppress(OSError, ValueError, ZeroDivisionError):
        count, sample = json.loads(_note_of(spec, cache).read_bytes())
        for name in sample:
            with suppress(FileNotFoundError):
                size += (cache / name).stat().st_size
        return int(size * count / len(sample))
    return 0


def _note_of(spec: RunSpec, cache: Path) -> Path:
    model = spec.model
    encoders = (model.path, model.revision, model.pipeline, model.vae, model.max_text_tokens, model.text_quantization)
    key = key_of(
        "cached",
        encoders,
        model.clip_skip,
        spec.lora.text_encoders,
        spec.device,
        spec.precision,
        spec.tf32,
        *spec.datasets,
    )
    return cache / "encoded" / key
