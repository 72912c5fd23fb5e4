"""`model.assistant_lora`: a frozen LoRA that undoes a model's distillation during training steps, and only then."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tunerd_trainer.models.layout import LORA_FILES
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.lora_contents import method_for, unusable_lora
from tunerd_trainer.models.methods.lora_files import Factors, read_lora
from tunerd_trainer.models.methods.targets import layers_of
from tunerd_trainer.models.modules import Modules

KEY = "model.assistant_lora"


class Assistant(nn.Module):
    """Its factors are buffers outside the state dict, so no optimizer, checkpoint or export gets them."""

    down: Tensor
    up: Tensor

    def __init__(self, factors: Factors, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("down", factors.down.to(device, dtype), persistent=False)
        self.register_buffer("up", factors.up.to(device, dtype), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(linear(inputs.to(self.down.dtype), self.down), self.up)


def read_assistant(model: BaseModel, denoiser: nn.Module) -> dict[str, Factors]:
    """`denoiser` must still have its plain layers."""
    file = read_lora(model, layers_of(Modules({model.layout.family.denoiser: denoiser})), KEY)
    if method_for(file.stored) != "lora" or any(factors.down.ndim != 2 for factors in file.weights.values()):
        why = "it is a DoRA or a LoKr, or adapts convolutions"
        raise unusable_lora(model.path(LORA_FILES[KEY][0]).name, KEY, why, "Give a plain LoRA of linear layers.")
    return dict(file.weights)


def add_assistant(denoiser: nn.Module, layers: Mapping[str, Factors], device: torch.device, dtype: torch.dtype) -> None:
    """Adds to each layer's output while it is in training mode, whether the layer is plain, adapted or packed."""
    for name, factors in layers.items():
        layer = denoiser.get_submodule(name)
        layer.add_module("assistant", Assistant(factors, device, dtype))
        layer.register_forward_hook(_with_assistant)


def assistant_weights(model: nn.Module) -> int:
    return sum(each.down.numel() + each.up.numel() for each in model.modules() if isinstance(each, Assistant))


def _with_assistant(layer: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    return outputs + layer.assistant(inputs[0]).to(outputs.dtype) if layer.training else outputs
