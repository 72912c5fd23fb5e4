"""Compares two scans of a run's datasets."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from tunerd_proto.dataset_files import DATASET_PATHS, REFERENCE
from tunerd_proto.text import dataset_name
from tunerd_proto.v1 import DataChanges, DatasetRevision, DatasetSpec
from tunerd_trainer.data.samples import TARGET, Sample
from tunerd_trainer.data.shard_sets import ShardSet
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.storage.interface import printable, without_upload

# The keys that change how a dataset's samples are used, and not the samples themselves.
USE_KEYS = (
    *("repeats", "weight", "prior_preservation", "prior_target", "unmasked_weight"),
    *("shuffle_tags", "tag_dropout", "keep_tags"),
)


class Scan(NamedTuple):
    revision: DatasetRevision
    samples: Sequence[Sample]
    streamed: Sequence[ShardSet] = ()


def trains_alike(old: Scan, new: Scan) -> bool:
    """True if both scans give the same samples in the same order, wherever their files are stored."""
    has_same_shards = list(_shards(old).values()) == list(_shards(new).values())
    has_same_samples = list(map(_content, old.samples)) == list(map(_content, new.samples))
    return _mixing(old) == _mixing(new) and has_same_shards and has_same_samples


def data_changes(old: Scan, new: Scan) -> DataChanges:
    """A streamed shard counts as one file. Its samples count only if no shard differs, as when a setting does."""
    shards = _shards(old), _shards(new)
    by_shard = {place[0] for place, _ in shards[0].items() ^ shards[1].items()}
    before, after = (
        own | {_place(sample): _content(sample) for sample in scan.samples if sample.dataset not in by_shard}
        for scan, own in zip((old, new), shards, strict=True)
    )
    gone = Counter(content for place, content in before.items() if place not in after)
    arrived = Counter(content for place, content in after.items() if place not in before)
    changes = DataChanges(
        added=(arrived - gone).total(),
        changed=sum(before.get(place, content) != content for place, content in after.items()),
        removed=(gone - arrived).total(),
        moved=(arrived & gone).total(),
    )
    kinds = {"new": changes.added, "changed": changes.changed, "removed": changes.removed}
    affected = {place[0] for place, _ in before.items() ^ after.items()}
    datasets = [each for index, each in enumerate(new.revision.datasets) if index in affected] or new.revision.datasets
    paths = printable(", ".join(dict.fromkeys(without_upload(dataset_name(each)) for each in datasets)))[:500]
    if counts := [f"{count:,} {kind}" for kind, count in kinds.items() if count]:
        listed = " and ".join(filter(None, (", ".join(counts[:-1]), counts[-1])))
        changes.summary = f"{listed} {'file' if counts[-1].startswith('1 ') else 'files'} in {paths}"
        if keys := _changed_settings(old, new):
            changes.summary += f", as read with other settings ({', '.join(keys)})"
    elif _mixing(old) != _mixing(new):
        changes.summary = f"other repeats, weights, shard groups or tag settings for {paths}"
    return changes


def held_out_differs(held_out: Sequence[Sample], given: Sequence[Sample], *, has_split: bool) -> bool:
    """`given` are the current images of `validation.datasets`. With a split, `held_out` also contains others."""
    before, now = set(map(_content, held_out)), set(map(_content, given))
    return not now <= before if has_split else now != before


def _changed_settings(old: Scan, new: Scan) -> list[str]:
    """The keys that may make the same files into other samples."""
    keys = (key for key in DatasetSpec.DESCRIPTOR.fields_by_name if key not in (*USE_KEYS, *DATASET_PATHS))
    pairs = zip(old.revision.datasets, new.revision.datasets, strict=False)
    same = [(before, after) for before, after in pairs if without_upload(before.path) == without_upload(after.path)]
    return [key for key in keys if any(getattr(before, key) != getattr(after, key) for before, after in same)]


def _place(sample: Sample) -> tuple[object, ...]:
    """A table may pair one target with several references, each pair a sample of its own."""
    locations = (asset.location for asset in sample.assets if asset.role in (TARGET, REFERENCE))
    return sample.dataset, *((without_upload(each.path), each.row) for each in locations)


def _content(sample: Sample) -> Sample:
    return sample._replace(assets=tuple(asset._replace(location=Location("")) for asset in sample.assets))


def _shards(scan: Scan) -> dict[tuple[object, ...], object]:
    shards = ((each.dataset, shard) for each in scan.streamed for shard in each.shards)
    return {(index, without_upload(shard.path)): (index, shard.version) for index, shard in shards}


def _mixing(scan: Scan) -> list[tuple[object, ...]]:
    uses = [(each.HasField("weight"), *attrgetter(*USE_KEYS)(each)) for each in scan.revision.datasets]
    return [*uses, *((each.dataset, each.group) for each in scan.streamed)]
