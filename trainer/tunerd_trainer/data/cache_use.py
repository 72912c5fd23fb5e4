"""Protects cache files that are in use from pruning. A file's modification time records when it was last used."""

import fcntl
import json
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.files import key_of, write_file

LATENTS, TEXTS, SCANS = "latents", "texts", "scans"
# New files are never pruned: an upload precedes the run that uses it, and a file being written has no owner yet.
GRACE_NANOSECONDS = 3600 * 10**9
SAMPLED_ENTRIES = 200


def mark_used(path: Path) -> bool:
    """Returns False if the file is missing. Uses this machine's clock, since a file server's may differ."""
    try:
        os.utime(path, ns=(now := time.time_ns(), now))
    except FileNotFoundError:
        return False
    except PermissionError:  # The file belongs to another user of a shared cache.
        return path.exists()
    return True


@contextmanager
def cache_lock(cache: Path, *, to_remove: bool = False) -> Iterator[None]:
    """Held while files are marked or removed, so that no file is pruned between being found and being marked."""
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if to_remove else fcntl.LOCK_SH)
        yield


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
    key = key_of("cached", encoders, spec.device, spec.precision, spec.tf32, *spec.datasets)
    return cache / "encoded" / key
