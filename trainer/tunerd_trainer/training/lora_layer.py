"""A LoRA layer's arithmetic, in fewer kernels and with fewer copies than PEFT's general one takes."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

ADAPTER = "default"


class LeanLinear(lora.Linear):  # type: ignore[misc]
    """For one plain adapter that is always on.

    PEFT widens the input to the adapter's fp32, which autocast narrows again and keeps for the backward pass. It also
    scales and adds in passes of their own.
    """

    def forward(self, inputs: Any) -> Tensor:
        rows = inputs.to(self.base_layer.weight.dtype).flatten(0, -2)  # Once, since it may be a copy.
        outputs: Tensor = self.base_layer(rows)
        low, up = nn.functional.linear(rows, self.lora_A[ADAPTER].weight), self.lora_B[ADAPTER].weight
        outputs.addmm_(low, up.to(outputs.dtype).T, alpha=self.scaling[ADAPTER])
        return outputs.view(*inputs.shape[:-1], -1)


def make_lean(denoiser: nn.Module) -> None:
    for layer in denoiser.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = LeanLinear
