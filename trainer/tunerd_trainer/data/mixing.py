"""How many of an epoch's samples each dataset gives."""

from collections.abc import Iterator

from tunerd_proto.v1 import DatasetRevision, Problem

MAX_EPOCH = 50_000_000  # Its order is held in memory.


def epoch_counts(revision: DatasetRevision) -> list[int]:
    """With weights, the epoch is just long enough for every dataset that has a share to get its repeats."""
    least = [size * dataset.repeats for size, dataset in zip(revision.pass_samples, revision.datasets, strict=True)]
    if not any(dataset.HasField("weight") for dataset in revision.datasets):
        return _halved(least, [bool(dataset.prior_preservation) for dataset in revision.datasets])
    weights = [dataset.weight if dataset.HasField("weight") else 1 for dataset in revision.datasets]
    scale = max(count / weight for count, weight in zip(least, weights, strict=True) if weight)
    return [round(weight * scale) for weight in weights]


def _halved(least: list[int], is_prior: list[bool]) -> list[int]:
    """If there are class images, the side with fewer samples is repeated to match the other."""
    sides = [sum(count for count, prior in zip(least, is_prior, strict=True) if prior == side) for side in (0, 1)]
    if not all(sides):
        return least
    return [round(count * max(sides) / sides[prior]) for count, prior in zip(least, is_prior, strict=True)]


def epoch_problems(revision: DatasetRevision) -> Iterator[Problem]:
    if (length := sum(epoch_counts(revision))) > MAX_EPOCH:
        reason = f"An epoch would have {length:,} samples, and may have {MAX_EPOCH:,}."
        yield Problem(code="OUT_OF_RANGE", field="datasets", reason=reason, fix="Use fewer repeats or closer weights.")
