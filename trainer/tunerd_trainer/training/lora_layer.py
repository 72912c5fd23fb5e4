"""A LoRA layer's arithmetic, in fewer kernels and with fewer copies than PEFT's general one takes."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

ADAPTER = "default"


class LeanLinear(lora.Linear):  # type: ignore[misc]
    """For one plain adapter that is always on.

    PEFT widens the input to the adapter's fp32, which autocast narrows again and keeps for the backward pass. It also
    scales and adds in passes of their own.
    """

    def forward(self, inputs: Any) -> Tensor:
        inputs = inputs.to(self.base_layer.weight.dtype)
        outputs, low = self.base_layer(inputs), nn.functional.linear(inputs, self.lora_A[ADAPTER].weight)
        up, scale = self.lora_B[ADAPTER].weight, self.scaling[ADAPTER]
        return torch.addmm(outputs.flatten(0, -2), low.flatten(0, -2), up.T, alpha=scale).view(outputs.shape)


def make_lean(denoiser: nn.Module) -> None:
    for layer in denoiser.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = LeanLinear
