"""The source of encoded images and captions, for training batches and validation."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tunerd_trainer.data.cache import Cache, read_entry
from tunerd_trainer.data.samples import Crop
from tunerd_trainer.models.family import Text


class Encoder(Protocol):
    """Every tensor is on the host."""

    def image(self, crop: Crop) -> dict[str, Tensor]:
        """For a control image, its `pixels`. For the others, the `mean` and `std` of the latents."""

    def caption(self, caption: str, references: tuple[Crop, ...]) -> Text: ...

    def prompt(self, prompt: str, references: tuple[Crop, ...]) -> Text:
        """Like `caption`, but need not be bit-reproducible, since validation prompts are not trained on."""


@dataclass(frozen=True)
class CachedEncoder:
    """Reads what `CacheFiller` has encoded ahead of training."""

    cache: Cache

    def image(self, crop: Crop) -> dict[str, Tensor]:
        return read_entry(self.cache.image(crop))

    def caption(self, caption: str, references: tuple[Crop, ...]) -> Text:
        return read_entry(self.cache.text(caption, references))

    def prompt(self, prompt: str, references: tuple[Crop, ...]) -> Text:
        return read_entry(self.cache.prompt(prompt, references))
