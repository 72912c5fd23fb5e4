"""How many samples each dataset contributes to an epoch."""

from collections.abc import Iterator

from tunerd_proto.v1 import DatasetRevision, Problem

MAX_EPOCH = 50_000_000  # An epoch's order is kept in memory.


def epoch_counts(revision: DatasetRevision) -> list[int]:
    """With weights, the epoch is just long enough for every dataset of nonzero weight to get its repeats."""
    counts = [size * dataset.repeats for size, dataset in zip(revision.pass_samples, revision.datasets, strict=True)]
    if not any(dataset.HasField("weight") for dataset in revision.datasets):
        return _balanced(counts, [bool(dataset.prior_preservation) for dataset in revision.datasets])
    weights = [dataset.weight if dataset.HasField("weight") else 1 for dataset in revision.datasets]
    scale = max(count / weight for count, weight in zip(counts, weights, strict=True) if weight)
    return [round(weight * scale) for weight in weights]


def _balanced(counts: list[int], is_prior: list[bool]) -> list[int]:
    """With prior preservation, repeats the smaller of the instance and class sides to match the larger."""
    sides = [sum(count for count, prior in zip(counts, is_prior, strict=True) if prior == side) for side in (0, 1)]
    if not all(sides):
        return counts
    return [round(count * max(sides) / sides[prior]) for count, prior in zip(counts, is_prior, strict=True)]


def epoch_problems(revision: DatasetRevision) -> Iterator[Problem]:
    if (length := sum(epoch_counts(revision))) > MAX_EPOCH:
        reason = f"An epoch would have {length:,} samples, and the limit is {MAX_EPOCH:,}."
        yield Problem(code="OUT_OF_RANGE", field="datasets", reason=reason, fix="Use fewer repeats or closer weights.")
