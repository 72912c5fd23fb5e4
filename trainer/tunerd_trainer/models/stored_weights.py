"""A part's weights as its files store them: still memory-mapped, and with the scales of fp8 weights kept apart."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tunerd_trainer.core.imports import no_warnings
from tunerd_trainer.models.single_file import DENOISER_PREFIXES, SCALE, is_weight, without_prefix

Tensors = dict[str, Tensor]
# diffusers' converters know these norms by their authors' `scale`, which ComfyUI now saves as `weight`.
RENAMED_NORM = re.compile(r"(\.(?:query|key)_norm|^distilled_guidance_layer\.norms\.\d+)\.weight$")


@dataclass(frozen=True)
class StoredWeights:
    tensors: Tensors
    scales: Tensors  # Empty, or one for each tensor: a view in its shape that takes no memory.

    @classmethod
    def of(cls, stored: Mapping[str, Tensor]) -> "StoredWeights":
        tensors = {key: tensor for key, tensor in stored.items() if is_weight(key)}
        given = {SCALE.sub(".weight", key): scale.float() for key, scale in stored.items() if SCALE.search(key)}
        scales = {key: given.get(key, torch.ones(())).expand_as(each) for key, each in tensors.items() if given}
        return cls(tensors, scales)

    def renamed(self, rename: Callable[[Tensors], Tensors]) -> "StoredWeights":
        """`rename` may also split and reorder tensors, which it then does to their scales too."""
        return StoredWeights(rename(dict(self.tensors)), rename(dict(self.scales)) if self.scales else {})

    def scaled(self) -> Tensors:
        return self.tensors | {key: self.tensors[key].float() * scale for key, scale in self.scales.items()}


def with_diffusers_names(denoiser: Any, tensors: Tensors) -> Tensors:
    """Converts a single file's denoiser, unless it already has the names of the module `denoiser`."""
    tensors, class_name = {without_prefix(key): each for key, each in tensors.items()}, type(denoiser).__name__
    missing = denoiser.state_dict().keys() - tensors.keys()
    is_converted = not missing or tensors.keys() <= denoiser.state_dict().keys()
    if is_converted or class_name not in SINGLE_FILE_LOADABLE_CLASSES:
        return tensors
    prefix = DENOISER_PREFIXES[0] if class_name.startswith("UNet") else ""  # Only that converter needs it.
    original = {prefix + RENAMED_NORM.sub(r"\1.scale", key): each for key, each in tensors.items()}
    convert = SINGLE_FILE_LOADABLE_CLASSES[class_name]["checkpoint_mapping_fn"]
    with _NoCopyInCat(), no_warnings():
        converted: Tensors = convert(config=dict(denoiser.config), checkpoint=original)
    return converted


class _NoCopyInCat(TorchFunctionMode):
    """diffusers' converter passes a third of FLUX.1's weights through `torch.cat([weight])`, which copies them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.cat and len(args[0]) == 1:
            return args[0][0]
        return function(*args, **(kwargs or {}))
