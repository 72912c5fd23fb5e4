"""How many samples a shard has: from the files that its writer left beside it, or from its headers."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tunerd_proto.dataset_files import is_tar, split_suffix
from tunerd_trainer.data.mixing import MAX_COUNT
from tunerd_trainer.data.sources.arrow import count_rows
from tunerd_trainer.data.sources.webdataset import walk
from tunerd_trainer.storage.interface import File
from tunerd_trainer.storage.paths import Storage, outages

INDEX_FILES = ("sizes.json", "_info.json", "wids-meta.json", "shardindex.json")
MAX_INDEX_FILE = 2**26


def count_samples(storage: Storage, shard: File, max_bytes: float = math.inf) -> int:
    """Reads no image. Past `max_bytes`, it stops and estimates the rest."""
    with outages(shard.path), storage.open(shard.path) as stream:
        if not is_tar(shard.name):
            return count_rows(stream, shard.size, max_bytes)
        walked = walk(stream, shard.size, max_bytes=max_bytes)
    count = sum(bool(sample.images()) for sample in walked.samples)
    return count if walked.is_damaged else round(count * shard.size / max(1, walked.stopped_at))


def index_files(storage: Storage, shards: Sequence[File]) -> list[File]:
    """The files beside the shards that list them all, as OpenCLIP, timm or wids keep one."""
    folders = dict.fromkeys(shard.path.rpartition("/")[0] for shard in shards)
    return [file for folder in folders for name in INDEX_FILES if (file := _beside(storage, f"{folder}/{name}"))]


def indexed_counts(storage: Storage, shards: Sequence[File]) -> dict[str, int]:
    """By the shards' paths. An index file that cannot be understood gives none."""
    counts: dict[str, int] = {}
    for file in index_files(storage, shards):
        with suppress(TypeError, KeyError, AttributeError, ValueError, OverflowError):
            listed = {name: int(count) for name, count in _counts_in(_json_in(storage, file)).items()}
            folder = file.path.rpartition("/")[0]
            counts |= {f"{folder}/{name}": count for name, count in listed.items() if _is_count(count)}
    return counts


def record_of(storage: Storage, shard: File) -> File | None:
    """The file with this one shard's count: a Parquet file itself, or the `_stats.json` that img2dataset writes."""
    stem, suffix = split_suffix(shard.path)
    return shard if suffix == ".parquet" else _beside(storage, f"{stem}_stats.json")


def recorded_count(storage: Storage, shard: File) -> int | None:
    if (record := record_of(storage, shard)) is shard:
        return count_samples(storage, shard)
    stats = _json_in(storage, record)
    return count if isinstance(stats, dict) and _is_count(count := stats.get("successes")) else None


def _counts_in(index: Any) -> dict[str, Any]:
    if "shardlist" in index:
        return {each["url"]: each["nsamples"] for each in index["shardlist"]}
    if "splits" in index:
        splits = index["splits"].values()
        return {
            name: count for each in splits for name, count in zip(each["filenames"], each["shard_lengths"], strict=True)
        }
    return dict(index)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value <= MAX_COUNT


def _beside(storage: Storage, path: str) -> File | None:
    """Looks in the folder's listing, so that a missing file takes no request."""
    return storage.find(path, path.rpartition("/")[0])


def _json_in(storage: Storage, file: File | None) -> Any:
    with suppress(OSError, ValueError, RecursionError):
        if file and file.size <= MAX_INDEX_FILE:
            return json.loads(storage.read(file.path))
    return None
