"""Shuffles and drops the comma-separated tags of a caption."""

import numpy as np

from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.text import mentions
from tunerd_trainer.core.text_settings import varies_tags


def with_varied_tags(caption: str, dataset: DatasetSpec, random: np.random.Generator) -> str:
    """The trigger's tags and the first `keep_tags` of the others stay where they are."""
    if not varies_tags(dataset):
        return caption
    tags, triggers = _tags_in(caption), _tags_in(dataset.trigger)
    others = [place for place, tag in enumerate(tags) if not any(mentions(tag, each) for each in triggers)]
    free = others[dataset.keep_tags :]
    # Both are always sampled, so that turning one on does not change the other's random numbers.
    order, is_dropped = random.permutation(len(free)), random.random(len(free)) < dataset.tag_dropout
    varied = tags.copy()
    for place, source in zip(free, order if dataset.shuffle_tags else range(len(free)), strict=True):
        varied[place] = "" if is_dropped[source] else tags[free[source]]
    return ", ".join(filter(None, varied))


def _tags_in(text: str) -> list[str]:
    return [tag for piece in text.split(",") if (tag := piece.strip())]
