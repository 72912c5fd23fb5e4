"""The source of encoded images and captions, for training batches and validation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch import Tensor

from tunerd_trainer.data.cache import Cache, read_entry
from tunerd_trainer.data.samples import Crop
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import Text
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.text_encoders import TextPipeline


class Encoder(Protocol):
    """Every tensor is on the host."""

    @property
    def is_live(self) -> bool:
        """True if `caption` uses the device, so that it must not run during a step."""

    def image(self, crop: Crop) -> dict[str, Tensor]:
        """A control image's `pixels`, a `mask` at the latents' size, or the `mean` and `std` of the latents.

        Beside the latents are a clip's conditions, if its family has any.
        """

    def caption(self, caption: str, references: tuple[Crop, ...]) -> Text: ...

    def prompt(self, prompt: str, references: tuple[Crop, ...]) -> Text:
        """Like `caption`, but need not be bit-reproducible, since validation prompts are not trained on."""


@dataclass(frozen=True)
class CachedEncoder:
    """Reads what `CacheFiller` has encoded ahead of training."""

    cache: Cache
    is_live = False

    def image(self, crop: Crop) -> dict[str, Tensor]:
        return read_entry(self.cache.image(crop))

    def caption(self, caption: str, references: tuple[Crop, ...]) -> Text:
        return read_entry(self.cache.text(caption, references))

    def prompt(self, prompt: str, references: tuple[Crop, ...]) -> Text:
        return read_entry(self.cache.prompt(prompt, references))


@dataclass(frozen=True)
class LiveEncoder(CachedEncoder):
    """Keeps the frozen text encoders on the device, and encodes each caption as it is needed. It stores none."""

    model: BaseModel
    placement: Placement
    is_live = True

    def caption(self, caption: str, references: tuple[Crop, ...]) -> Text:
        return self._pipeline.encode(caption)  # The handshake refuses text encoders that see the references.

    @cached_property
    def _pipeline(self) -> TextPipeline:
        return TextPipeline.load(self.model, self.placement)


def encoder_for(cache: Cache, model: BaseModel, placement: Placement) -> Encoder:
    return CachedEncoder(cache) if cache.has_captions else LiveEncoder(cache, model, placement)
