"""How work that uses the cache keeps pruning away from it: a file's modification time is when it was last wanted."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LATENTS, TEXTS, SCANS = "latents", "texts", "scans"
# An upload comes before the run that names it, and a file that is being written has no owner yet.
GRACE_NANOSECONDS = 3600 * 10**9


def mark_used(path: Path) -> bool:
    """False if there is no such file. By this machine's clock, since a file server's may differ."""
    try:
        os.utime(path, ns=(now := time.time_ns(), now))
    except FileNotFoundError:
        return False
    except PermissionError:  # Another user's, in a cache that they share.
        return path.exists()
    return True


@contextmanager
def cache_lock(cache: Path, *, to_remove: bool = False) -> Iterator[None]:
    """Held while files are marked or removed, so that none goes between being found and being marked."""
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if to_remove else fcntl.LOCK_SH)
        yield
