"""The networks that a training step runs, and their repeated blocks."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from tunerd_trainer.models.offloading import Offloader

Value = TypeVar("Value")

TEXT_ENCODER = "text_encoder"  # The start of each text encoder's name, and so of its parameters' checkpoint names.

SECOND_EXPERT = "transformer_2"


class Modules(nn.ModuleDict):
    """The denoisers, any text encoders in training, and whatever the method adds, under the pipeline's names."""

    offloader: Offloader | None = None  # If the spec has `model.offload`.

    @property
    def denoiser(self) -> Any:
        return next(iter(self.values()))

    @property
    def denoisers(self) -> dict[str, Any]:
        """The denoiser, and a second expert if both are trained."""
        return {name: module for name, module in self.items() if module is self.denoiser or name == SECOND_EXPERT}

    @property
    def text_encoders(self) -> dict[str, Any]:
        return {name: module for name, module in self.items() if name.startswith(TEXT_ENCODER)}

    @property
    def image_models(self) -> dict[str, Any]:
        return {name: module for name, module in self.items() if name not in self.text_encoders}

    def trained_parameters(self) -> dict[str, Tensor]:
        """Keyed by checkpoint name, which begins with the module's name except for the first denoiser's parameters."""
        return {self.checkpoint_name(name): weight for name, weight in self.named_parameters() if weight.requires_grad}

    def checkpoint_name(self, name: str) -> str:
        return name.removeprefix(f"{next(iter(self))}.")


def of_denoiser(named: Mapping[str, Value], index: int) -> dict[str, Value]:
    """Splits checkpoint names between the first denoiser, with all else that is trained, and a second expert."""
    prefix = f"{SECOND_EXPERT}."
    return {name.removeprefix(prefix): each for name, each in named.items() if name.startswith(prefix) == bool(index)}


def block_lists(model: nn.Module, names: Collection[str]) -> list[nn.ModuleList]:
    """The `ModuleList`s with these attribute names, at any depth. A family's facts give the names."""
    lists = ((path, module) for path, module in model.named_modules() if isinstance(module, nn.ModuleList))
    return [blocks for path, blocks in lists if path.rpartition(".")[2] in names]


def blocks_of(model: nn.Module, names: Collection[str]) -> list[nn.Module]:
    return [block for blocks in block_lists(model, names) for block in blocks]
