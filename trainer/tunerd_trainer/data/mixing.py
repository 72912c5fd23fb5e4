"""How many of an epoch's samples each dataset gives."""

from tunerd_proto.v1.run_pb2 import DatasetRevision


def epoch_counts(revision: DatasetRevision) -> list[int]:
    """With weights, the epoch is just long enough for every dataset that has a share to get its repeats."""
    least = [size * dataset.repeats for size, dataset in zip(revision.sizes, revision.datasets, strict=True)]
    if not any(dataset.HasField("weight") for dataset in revision.datasets):
        return least
    weights = [dataset.weight if dataset.HasField("weight") else 1 for dataset in revision.datasets]
    scale = max(count / weight for count, weight in zip(least, weights, strict=True) if weight)
    return [round(weight * scale) for weight in weights]
