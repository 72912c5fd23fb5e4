"""Class images that the base model generates. They have no files: each is generated when it has to be encoded."""

from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.buckets import Canvas, sizes_for
from tunerd_trainer.core.files import key_of
from tunerd_trainer.data.samples import Asset, Sample
from tunerd_trainer.data.sources.captions import cleaned
from tunerd_trainer.data.sources.entries import Location

PREFIX = "generated:"  # Followed by the caption, it takes the place of a path. The location's row is the seed.
INFERENCE_STEPS = 30


def generated_samples(dataset: DatasetSpec, index: int, canvas: Canvas) -> list[Sample]:
    (caption,) = cleaned([dataset.caption], dataset.trigger) if dataset.caption.strip() else (dataset.trigger,)
    (size,) = sizes_for(dataset.resolution, canvas)
    locations = (Location(PREFIX + caption, seed) for seed in range(1, dataset.generate + 1))
    assets = (Asset(location, key_of(*location, size)) for location in locations)
    return [Sample((asset,), (caption,), size, size, index, flip=dataset.flip) for asset in assets]


def is_generated(asset: Asset) -> bool:
    return asset.location.path.startswith(PREFIX)


def caption_and_seed(asset: Asset) -> tuple[str, int]:
    return asset.location.path.removeprefix(PREFIX), asset.location.row
