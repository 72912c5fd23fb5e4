"""The SHA-256 of model files. Hashing 30 GB takes a minute, so a hash is cached until its file changes."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from tunerd_proto.dataset_files import sha256_of
from tunerd_trainer.core.files import key_of, write_file
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.threads import map_ahead

HASHING_THREADS = 4


def digests_of(paths: Iterable[Path], cache: Path, reporter: Reporter) -> dict[Path, str]:
    hash_files = _hash_files(paths, cache)
    unknown = [path for path, hash_file in hash_files.items() if not hash_file.exists()]
    hashes = map_ahead(sha256_of, unknown, HASHING_THREADS)
    for path, digest in zip(reporter.track("hash model files", unknown), hashes, strict=True):
        write_file(hash_files[path], digest.encode())
    return {path: hash_file.read_text() for path, hash_file in hash_files.items()}


def bytes_to_hash(paths: Iterable[Path], cache: Path) -> int:
    return sum(path.stat().st_size for path, hash_file in _hash_files(paths, cache).items() if not hash_file.exists())


def _hash_files(paths: Iterable[Path], cache: Path) -> dict[Path, Path]:
    """Where each hash is cached: in HF_HOME, shared by every state folder and `--output`, or else in `cache`."""
    shared = _shared_folder()

    def hash_file(path: Path) -> Path:
        stat = path.stat()
        local = cache / "digests" / key_of(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return shared / local.name if shared and not local.exists() else local

    return {path: hash_file(path) for path in paths}


def _shared_folder() -> Path | None:
    with suppress(OSError):
        (shared := Path(constants.HF_ASSETS_CACHE, "tunerd", "digests")).mkdir(parents=True, exist_ok=True)
        if os.access(shared, os.W_OK):
            return shared
    return None
