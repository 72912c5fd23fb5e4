"""Caches what a scan found in each file, so that the next scan reads only the files that have changed."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunerd_trainer.core.files import key_of, write_file
from tunerd_trainer.data.cache_use import SCANS, mark_used

SAVE_INTERVAL_SECONDS = 60


def remembered(
    cache: Path, subject: Sequence[object], keys: Sequence[str], find: Callable[[list[int]], Iterable[Any]]
) -> list[Any]:
    """Returns a JSON value for each key. `find` computes the uncached values, given their positions in `keys`.

    A value is not cached if its key is empty or if it is an exception.
    """
    if not any(keys):
        return list(find(list(range(len(keys)))))
    name = key_of(*subject)
    path, known = cache / SCANS / name[:2] / name, {}
    with suppress(OSError, ValueError, TypeError):
        known = dict(json.loads(path.read_bytes()))
    values = [known.get(key) for key in keys]
    unknown = [index for index, value in enumerate(values) if value is None]

    def save() -> None:
        pairs = zip(keys, values, strict=True)
        kept = {key: value for key, value in pairs if key and value is not None and not isinstance(value, Exception)}
        with suppress(OSError):  # This cache only saves time, so a failed write is harmless.
            write_file(path, json.dumps(kept).encode(), durable=False)

    saved_at = time.monotonic()
    try:
        for index, value in zip(unknown, find(unknown) if unknown else (), strict=True):
            values[index] = value
            if time.monotonic() - saved_at > SAVE_INTERVAL_SECONDS:  # Pausing the run kills the scan.
                save()
                saved_at = time.monotonic()
    finally:
        if unknown:
            save()
        mark_used(path)
    return values
