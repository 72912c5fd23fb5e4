"""Which settings make text encoders run during training, where they otherwise only fill the cache."""

from tunerd_proto.v1 import DatasetSpec, RunSpec
from tunerd_trainer.core.choices import ADAPTERS


def trains_text_encoders(spec: RunSpec) -> bool:
    return spec.lora.text_encoders and spec.method in ADAPTERS


def varies_tags(dataset: DatasetSpec) -> bool:
    return dataset.shuffle_tags or dataset.tag_dropout > 0


def encodes_captions_live(spec: RunSpec) -> bool:
    """Varied tags give too many captions to cache. `spec` is the one that the run began with."""
    return any(map(varies_tags, spec.datasets))
