"""Compares two scans of a run's datasets."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from tunerd_proto.dataset_files import REFERENCE
from tunerd_proto.text import dataset_name
from tunerd_proto.v1 import DataChanges, DatasetRevision
from tunerd_trainer.data.samples import TARGET, Sample
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.storage.interface import printable, without_upload

# The keys that change how a dataset's samples are used, and not the samples themselves.
USE_KEYS = (
    *("repeats", "weight", "prior_preservation", "prior_target", "unmasked_weight"),
    *("shuffle_tags", "tag_dropout", "keep_tags"),
)
Scan = tuple[DatasetRevision, Sequence[Sample]]


def trains_alike(old: Scan, new: Scan) -> bool:
    """True if both scans give the same samples in the same order, wherever their files are stored."""
    return _mixing(old[0]) == _mixing(new[0]) and list(map(_content, old[1])) == list(map(_content, new[1]))


def data_changes(old: Scan, new: Scan) -> DataChanges:
    before, after = ({_place(sample): _content(sample) for sample in samples} for _, samples in (old, new))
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
    datasets = [each for index, each in enumerate(new[0].datasets) if index in affected] or new[0].datasets
    paths = printable(", ".join(dict.fromkeys(without_upload(dataset_name(each)) for each in datasets)))[:500]
    if counts := [f"{count:,} {kind}" for kind, count in kinds.items() if count]:
        listed = " and ".join(filter(None, (", ".join(counts[:-1]), counts[-1])))
        changes.summary = f"{listed} {'file' if counts[-1].startswith('1 ') else 'files'} in {paths}"
    elif _mixing(old[0]) != _mixing(new[0]):
        changes.summary = f"other repeats, weights or tag settings for {paths}"
    return changes


def held_out_differs(held_out: Sequence[Sample], given: Sequence[Sample], *, has_split: bool) -> bool:
    """`given` are the current images of `validation.datasets`. With a split, `held_out` also contains others."""
    before, now = set(map(_content, held_out)), set(map(_content, given))
    return not now <= before if has_split else now != before


def _place(sample: Sample) -> tuple[object, ...]:
    """A table may pair one target with several references, each pair a sample of its own."""
    locations = (asset.location for asset in sample.assets if asset.role in (TARGET, REFERENCE))
    return sample.dataset, *((without_upload(each.path), each.row) for each in locations)


def _content(sample: Sample) -> Sample:
    return sample._replace(assets=tuple(asset._replace(location=Location("")) for asset in sample.assets))


def _mixing(revision: DatasetRevision) -> list[tuple[object, ...]]:
    return [(each.HasField("weight"), *attrgetter(*USE_KEYS)(each)) for each in revision.datasets]
