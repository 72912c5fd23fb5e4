"""Decides which of a spec's images are trained on, and which are held out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tunerd_proto.scores import holds_out
from tunerd_proto.v1 import DatasetRevision, DatasetSpec, Problem, RunSpec
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.data.freezing import Streaming, scan_or_freeze
from tunerd_trainer.data.generated import generated_samples
from tunerd_trainer.data.mixing import MAX_COUNT, epoch_counts, epoch_problems, set_epoch
from tunerd_trainer.data.samples import Sample
from tunerd_trainer.data.scanner import ScannedDataset, Scanner
from tunerd_trainer.data.shard_sets import ShardSet, copy_bytes
from tunerd_trainer.data.sources.captions import placeholder_problems
from tunerd_trainer.data.sources.listing import skip_problems
from tunerd_trainer.data.split import split_count, split_problems
from tunerd_trainer.storage.interface import without_upload


@dataclass(frozen=True)
class Selection:
    scanned: list[ScannedDataset]  # `datasets`, then `validation.datasets`.
    trained: list[Sample]
    held_out: list[Sample]
    revision: DatasetRevision  # Counts only the images that are trained on.
    problems: list[Problem]

    @property
    def streamed(self) -> list[ShardSet]:
        return [each.streamed for each in self.scanned if each.streamed]


@dataclass(frozen=True)
class Ancestry:
    """The parent's images, for a run that starts from another run's checkpoint."""

    trained: Iterable[Sample] = ()  # These cannot be held out.
    held_out: Sequence[Sample] = ()  # A split takes these first, if they are still there.


def select(
    scanner: Scanner,
    datasets: Sequence[DatasetSpec],
    held_out: RunSpec | list[Sample],
    ancestry: Ancestry = Ancestry(),
    *,
    streaming: Streaming,
) -> Selection:
    """`held_out` is either the held-out samples, or the spec that says how to choose them."""
    own = [_scan(scanner, dataset, index, streaming) for index, dataset in enumerate(datasets)]
    usable, others = [sample for each in own for sample in each.samples], []
    problems: list[Problem] = []
    if isinstance(held_out, RunSpec):
        spec, validation = held_out, held_out.validation
        others = [scanner.scan(each, "validation.datasets", index) for index, each in enumerate(validation.datasets)]
        given = [sample for each in others for sample in each.samples]
        seen = _seen_among([*usable, *given], ancestry.trained) if holds_out(spec) else set()
        problems += _seen_problems(others, seen)
        subjects = [sample for sample in usable if not datasets[sample.dataset].prior_preservation]
        taken = {sample.target.sha256 for sample in given}
        free = [sample for sample in subjects if sample.target.sha256 not in taken]
        held_before = excluding(given, ancestry.held_out)
        held_out = given + _split(free, seen, held_before, spec, problems)
    trained = excluding(held_out, usable)
    sizes = Counter[int]()
    for sample in trained:
        sizes[sample.dataset] += sample.repeats
    streamed = [each.streamed for each in own if each.streamed]
    unread = {each.dataset: each.samples - len(own[each.dataset].samples) for each in streamed}
    sizes.update(unread)
    revision = DatasetRevision(
        datasets=datasets,
        images=min(len(trained) + sum(unread.values()), MAX_COUNT),
        pass_samples=[min(sizes[index], MAX_COUNT) for index in range(len(datasets))],
        shards=sum(len(each.shards) for each in streamed),
        is_estimate=any(each.is_estimate for each in streamed),
        buckets=len({sample.shape for sample in trained}),
        skipped=sum(len(each.skips) for each in own),
        held_out=len(usable) - len(trained),
    )
    unusable: list[Problem] = []
    for each in own + others:
        captions = (caption for sample in each.samples for caption in sample.captions)
        unusable += skip_problems(each.dataset, each.field, len(each.samples), each.skips)
        unusable += placeholder_problems(captions, each.dataset, each.field)
    too_long = list(epoch_problems(revision))
    problems = unusable or [*problems, *_all_held_out_problems(own, revision.pass_samples), *too_long]
    if not too_long:
        set_epoch(revision)
        revision.shard_copy_bytes = copy_bytes(streamed, epoch_counts(revision))
    return Selection(own + others, trained, held_out, revision, problems)


def _scan(scanner: Scanner, dataset: DatasetSpec, index: int, streaming: Streaming) -> ScannedDataset:
    if not dataset.generate:
        return scan_or_freeze(scanner, dataset, index, streaming)
    return ScannedDataset(
        dataset, f"datasets[{index}]", generated_samples(dataset, index, scanner.layout.canvas), [], []
    )


def _identities(sample: Sample) -> tuple[str, ...]:
    """An image is identified by its bytes, and also by its path, since the file may have been saved again."""
    location, sha256 = sample.target.location, sample.target.sha256
    return (sha256,) if location.row > 0 else (sha256, without_upload(location.path))


def _all_identities(samples: Iterable[Sample]) -> set[str]:
    return {identity for sample in samples for identity in _identities(sample)}


def _seen_among(samples: Iterable[Sample], trained: Iterable[Sample]) -> set[str]:
    """`trained` is only iterated over, since it may be millions of streamed samples."""
    return _all_identities(samples).intersection(identity for sample in trained for identity in _identities(sample))


def excluding(excluded: Iterable[Sample], samples: Iterable[Sample]) -> list[Sample]:
    known = _all_identities(excluded)
    return [sample for sample in samples if not known or known.isdisjoint(_identities(sample))]


def _split(
    free: Sequence[Sample], seen: set[str], held_before: Sequence[Sample], spec: RunSpec, problems: list[Problem]
) -> list[Sample]:
    """Ignores the run's seed, so that runs on the same data are comparable. Each dataset keeps at least one image."""
    if not spec.validation.split:
        return []
    distinct = {sample.target.sha256: sample for sample in reversed(free)}
    is_seen = {sample.target.sha256 for sample in free if not seen.isdisjoint(_identities(sample))}
    # If possible, the image that a dataset keeps is one that could not be held out anyway.
    last = {sample.dataset: sample for sample in sorted(free, key=lambda sample: sample.target.sha256 in is_seen)}
    kept = is_seen | {sample.target.sha256 for sample in last.values()}
    candidates = [sample for sample in reversed(distinct.values()) if sample.target.sha256 not in kept]
    count, earlier = split_count(spec.validation.split, len(distinct)), _all_identities(held_before)
    if again := [sample for sample in candidates if not earlier.isdisjoint(_identities(sample))]:
        count = max(len(again), min(count, len(held_before)))  # New images only replace removed ones.
    elif held_before and is_seen:  # The parent swapped to this data but kept its earlier held-out images.
        return list(held_before)
    elif found := list(split_problems(spec, len(distinct), len(candidates), len(is_seen))):
        problems += found
        return []
    order = generator(0, Purpose.SPLIT).permutation(len(candidates))
    chosen = sorted(order, key=lambda index: earlier.isdisjoint(_identities(candidates[index])))[:count]
    return [candidates[index] for index in sorted(chosen)]


def _seen_problems(held_out: Sequence[ScannedDataset], seen: set[str]) -> Iterator[Problem]:
    for each in held_out:
        if known := [sample for sample in each.samples if not seen.isdisjoint(_identities(sample))]:
            images = f"{len(known):,} of these validation images, such as {known[0].target.location}"
            reason = f"The checkpoint was trained on {images}, so their loss would be too low."
            fix = "Remove those images from the validation dataset, or start from the base model."
            yield Problem(code="ALREADY_TRAINED_ON", field=f"{each.field}.path", reason=reason, fix=fix)


def _all_held_out_problems(scanned: Sequence[ScannedDataset], sizes: Sequence[int]) -> Iterator[Problem]:
    for each, size in zip(scanned, sizes, strict=True):
        if not size:
            reason = f"Every image in {each.dataset.path} is held out for validation, so none is left to train on."
            fix = "Give other images for validation, or hold out some of these with validation.split."
            yield Problem(code="DATASET_EMPTY", field=f"{each.field}.path", reason=reason, fix=fix)
