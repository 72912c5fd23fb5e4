"""Finds the shards that a path names, lists one, and decides whether they are streamed."""

import math
from collections.abc import Iterator, Sequence

from tunerd_proto.dataset_files import ROLE_KEYS, TAR_SHARD, is_tar, role_folders
from tunerd_proto.shard_patterns import MAX_SHARDS, is_pattern, matching, split_pattern
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.sources.entries import Finding, Shards, first_few
from tunerd_trainer.data.sources.pairs import COLUMN_KEYS, noun_of
from tunerd_trainer.data.sources.shard_counts import count_samples
from tunerd_trainer.data.sources.tables import list_table
from tunerd_trainer.data.sources.webdataset import list_tar
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import File, printable
from tunerd_trainer.storage.paths import Storage, path_order

MIN_STREAMED_SAMPLES = 10_000
SAMPLED_BYTES = 2**20  # How much of a shard is read to judge all of it.


def named_shards(storage: Storage, dataset: DatasetSpec) -> Shards | None:
    """The shards of a pattern, or the one tar file that is numbered as a shard. None for any other path."""
    path = dataset.path
    if not is_pattern(path) and not (is_tar(path) and (TAR_SHARD.search(path) or dataset.stream)):
        return None
    if file := storage.file(path):
        return Shards([file]) if is_tar(path) else None
    return Shards(_matching_files(storage, path)) if is_pattern(path) else None


def list_shard(
    storage: Storage, shard: File, dataset: DatasetSpec, field: str, max_bytes: float = math.inf
) -> Iterator[Finding]:
    if not is_tar(shard.name):
        return list_table(storage, shard, dataset, field)
    for role, _ in role_folders(dataset):
        reason = f"The images in WebDataset shards cannot be paired with a folder of {noun_of(role)}s."
        fix = f"Put each in its sample, as in fox.other.png, and name that field in `{COLUMN_KEYS[role]}`."
        raise refusal("TABLE_COLUMNS", reason, fix, field=f"{field}.{ROLE_KEYS[role]}")
    return list_tar(storage, shard, dataset, max_bytes)


def samples_to_stream(storage: Storage, shards: Sequence[File], dataset: DatasetSpec) -> int:
    """About how many samples the shards have, or 0 if they are not to be streamed."""
    if len(shards) > MAX_SHARDS:
        reason = f"{printable(dataset.path)} has {len(shards):,} shards, and the limit is {MAX_SHARDS:,}."
        raise refusal("OUT_OF_RANGE", reason, "Give a pattern that matches fewer, or write larger shards.")
    if not (dataset.stream if dataset.HasField("stream") else len(shards) > 1):
        return 0
    counts = ((shard, count_samples(storage, shard, SAMPLED_BYTES)) for shard in shards)
    shard, count = next(((shard, count) for shard, count in counts if count), (shards[0], 0))
    estimate = round(count * sum(each.size for each in shards) / max(1, shard.size))
    return estimate if dataset.stream or estimate > MIN_STREAMED_SAMPLES else 0


def _matching_files(storage: Storage, path: str) -> list[File]:
    folder, pattern = split_pattern(path)
    files = storage.walk(folder or "/") if "/" in pattern else storage.files_in(folder or "/")
    by_name = {file.path[len(folder) + 1 :]: file for file in files}
    try:
        names, missing = matching(pattern, by_name)
    except ValueError as error:
        raise refusal("BAD_PATH", f"The pattern is too large: {error}.", "Use * in place of the braces.") from error
    if not names:
        reason = f"No file in {printable(folder)} matches {printable(pattern)}."
        raise refusal("DATASET_NOT_FOUND", reason, f"The folder has: {first_few(sorted(by_name)) or 'nothing'}.")
    if missing:
        reason = f"Shards that the pattern names are missing in {printable(folder)}: {first_few(missing)}."
        raise refusal("DATASET_NOT_FOUND", reason, "Restore them, or use * to take the shards that are there.")
    return [by_name[name] for name in sorted(names, key=path_order)]
