"""The SHA-256 of model files. Hashing 30 GB takes a minute, so a hash is remembered while its file is untouched."""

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
    memos = _memos(paths, cache)
    unknown = [path for path, memo in memos.items() if not memo.exists()]
    hashes = map_ahead(sha256_of, unknown, HASHING_THREADS)
    for path, digest in zip(reporter.track("hash model files", unknown), hashes, strict=True):
        write_file(memos[path], digest.encode())
    return {path: memo.read_text() for path, memo in memos.items()}


def bytes_to_hash(paths: Iterable[Path], cache: Path) -> int:
    return sum(path.stat().st_size for path, memo in _memos(paths, cache).items() if not memo.exists())


def _memos(paths: Iterable[Path], cache: Path) -> dict[Path, Path]:
    """In HF_HOME, so that every state folder and `--output` shares them; or else in `cache`."""
    shared = _shared_folder()

    def memo(path: Path) -> Path:
        stat = path.stat()
        own = cache / "digests" / key_of(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return shared / own.name if shared and not own.exists() else own

    return {path: memo(path) for path in paths}


def _shared_folder() -> Path | None:
    with suppress(OSError):
        (shared := Path(constants.HF_ASSETS_CACHE, "tunerd", "digests")).mkdir(parents=True, exist_ok=True)
        if os.access(shared, os.W_OK):
            return shared
    return None
