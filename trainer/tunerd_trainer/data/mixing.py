"""How many samples each dataset contributes to an epoch."""

from collections.abc import Iterator

from tunerd_proto.v1 import DatasetRevision, Problem

MAX_EPOCH = 50_000_000  # For each streamed shard, or else in all. At worst, an order of this length is in memory.
MAX_COUNT = 2**31 - 1
MAX_SHUFFLED_AT_ONCE = 2_000_000  # A longer epoch takes seconds to shuffle, in every job that needs its order.


def epoch_counts(revision: DatasetRevision) -> list[int]:
    """With weights, the epoch is just long enough for every dataset of nonzero weight to get its repeats."""
    counts = [size * dataset.repeats for size, dataset in zip(revision.pass_samples, revision.datasets, strict=True)]
    if not any(dataset.HasField("weight") for dataset in revision.datasets):
        return _balanced(counts, [bool(dataset.prior_preservation) for dataset in revision.datasets])
    weights = [dataset.weight if dataset.HasField("weight") else 1 for dataset in revision.datasets]
    scale = max(count / weight for count, weight in zip(counts, weights, strict=True) if weight)
    return [round(weight * scale) for weight in weights]


def set_epoch(revision: DatasetRevision) -> None:
    """Fills in the length of a new revision's epoch, and how it is shuffled."""
    revision.samples = sum(epoch_counts(revision))
    revision.shuffles_by_group = bool(revision.shards) or revision.samples > MAX_SHUFFLED_AT_ONCE


def _balanced(counts: list[int], is_prior: list[bool]) -> list[int]:
    """With prior preservation, repeats the smaller of the instance and class sides to match the larger."""
    sides = [sum(count for count, prior in zip(counts, is_prior, strict=True) if prior == side) for side in (0, 1)]
    if not all(sides):
        return counts
    return [round(count * max(sides) / sides[prior]) for count, prior in zip(counts, is_prior, strict=True)]


def epoch_problems(revision: DatasetRevision) -> Iterator[Problem]:
    if (length := sum(epoch_counts(revision))) > (limit := min(MAX_EPOCH * max(1, revision.shards), MAX_COUNT)):
        reason = f"An epoch would have {length:,} samples, and the limit is {limit:,}."
        yield Problem(code="OUT_OF_RANGE", field="datasets", reason=reason, fix="Use fewer repeats or closer weights.")
