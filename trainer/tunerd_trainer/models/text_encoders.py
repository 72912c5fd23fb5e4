"""Loads a model's frozen text encoders and tokenizers, and encodes captions with them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from PIL.Image import Image

from tunerd_trainer.core.imports import no_warnings
from tunerd_trainer.core.tensor_files import is_finite
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import Family, Pipeline, Text
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.problems import ProblemError, refusal

Track = Callable[[Sequence[str]], Iterable[str]]  # Reports progress through the names of the parts.


@dataclass(frozen=True)
class TextPipeline:
    family: Family
    pipeline: Pipeline  # It has only the text parts.
    dtype: torch.dtype | None  # What the results are cast to, if the encoders run in another dtype than the run.

    @classmethod
    def load(
        cls, model: BaseModel, placement: Placement, track: Track = iter, *, in_fp32: bool = False
    ) -> "TextPipeline":
        """`in_fp32` is for a CPU that encodes for a GPU. Most CPUs are many times slower in half precision."""
        family = model.family
        names = track(family.frozen_text_parts)
        if in_fp32:
            parts = {name: model.load_mapped(name, torch.float32) for name in names}
        else:
            settings = (family.spec.text_quantization, placement.compute, placement.device)
            parts = {name: model.load_text_part(name, *settings) for name in names}
        return cls(family, family.pipeline(**parts), placement.compute if in_fp32 else None)

    @torch.no_grad()
    def encode(self, caption: str, references: Sequence[Image] = ()) -> Text:
        """The tensors are on the host. Captions are encoded one at a time, since a batch would change the rounding."""
        with no_warnings():  # The warnings are about truncated captions, which the scan has already counted.
            encoded = self.family.encode_edit(self.pipeline, caption, references)
        if self.dtype:
            encoded |= {name: each.to(self.dtype) for name, each in encoded.items() if each.is_floating_point()}
        encoded = {name: each.cpu() for name, each in encoded.items()}
        if not all(map(is_finite, encoded.values())):
            raise not_finite(f"The caption {caption!r}")
        return encoded


def not_finite(source: str) -> ProblemError:
    fix = "Use --set precision=bf16 or fp32. If the run already uses one of those, the model's encoder is damaged."
    return refusal("ENCODING_NOT_FINITE", f"{source} encodes to values that are not finite.", fix)
