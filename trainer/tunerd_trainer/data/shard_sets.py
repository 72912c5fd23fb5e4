"""What a revision freezes of a streamed dataset: which shards it has, and a version of each."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.storage.interface import File
from tunerd_trainer.storage.paths import Storage, is_remote, outages

DEFAULT_GROUP = 4
FIRST_SAMPLES = 1000  # Shards are scanned before the first step until they have given this many.
HASHED_BLOCKS, HASHED_BLOCK_BYTES = 8, 2**15


class Shard(NamedTuple):
    path: str
    size: int
    version: str
    samples: int  # As recorded, counted or estimated. Only the epoch's length and the mixing depend on it.
    scan_key: str = ""  # Names its scan. It changes with all that may change its samples.


class ShardSet(NamedTuple):
    dataset: int
    group: int  # The most shards whose samples are shuffled together.
    shards: tuple[Shard, ...]
    is_estimate: bool = False

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)


def group_of(dataset: DatasetSpec) -> int:
    return dataset.shard_group or DEFAULT_GROUP


def version_of(storage: Storage, shard: File) -> str:
    """An object store's checksum, or else a hash of evenly spaced blocks. Times would differ in a copy of the file."""
    if is_remote(shard.path) and shard.stamp:
        return shard.stamp.removeprefix(shard.path).strip()
    digest, last = hashlib.sha256(), max(0, shard.size - HASHED_BLOCK_BYTES)
    with outages(shard.path), storage.open(shard.path) as stream:
        for block in range(HASHED_BLOCKS):
            stream.seek(last * block // (HASHED_BLOCKS - 1))
            digest.update(stream.read(HASHED_BLOCK_BYTES))
    return f"{shard.size} {digest.hexdigest()[:32]}"


def leader_of(sets: Sequence[ShardSet], counts: Sequence[int]) -> ShardSet | None:
    """The streamed dataset with the most samples in an epoch. Its groups divide the plan."""
    return max((each for each in sets if counts[each.dataset]), key=lambda each: counts[each.dataset], default=None)


def copy_bytes(sets: Sequence[ShardSet], counts: Sequence[int]) -> int:
    """The most that is fetched at once: a group of the leader, and the others' groups that are mixed with it."""
    if not sets:
        return 0
    leader = leader_of(sets, counts) or sets[0]
    leading, total = sum(sorted(shard.samples for shard in leader.shards)[-leader.group :]), 0
    for each in sets:  # Also those of weight 0, which an update may raise.
        mixed_in = (
            leading * counts[each.dataset] / max(1, counts[leader.dataset]) * len(each.shards) / max(1, each.samples)
        )
        at_once = each.group * (1 if each is leader else 1 + math.ceil(mixed_in / each.group))
        total += sum(sorted(shard.size for shard in each.shards if is_remote(shard.path))[-at_once:])
    return total
