"""LoRA and DoRA forward passes that make fewer copies than PEFT's, and also work on packed weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from tunerd_trainer.models.quantization import PackedLinear

ADAPTER = "default"
TINY = torch.finfo(torch.float32).tiny


class LeanLinear(lora.Linear):  # type: ignore[misc]
    """A faster forward pass for a layer with one adapter.

    PEFT upcasts the input to the adapter's fp32, and keeps that copy for the backward pass. Here the adapter is cast
    instead, so no autocast is needed. PEFT also scales and adds in separate kernels.
    """

    def forward(self, inputs: Any) -> Tensor:
        rows = inputs.to(self.base_layer.weight.dtype).flatten(0, -2)  # Once, since it may be a copy.
        outputs: Tensor = self.base_layer(rows)
        if not self.disable_adapters:
            self.add_adapter_to(outputs, self.lora_dropout[ADAPTER](rows))
        return outputs.view(*inputs.shape[:-1], -1)

    def add_adapter_to(self, outputs: Tensor, rows: Tensor) -> Tensor:
        down, up = (each[ADAPTER].weight.to(rows.dtype) for each in (self.lora_A, self.lora_B))
        return outputs.addmm_(nn.functional.linear(rows, down), up.T, alpha=self.scaling[ADAPTER])


class LeanDora(LeanLinear):
    """Each row of the adapted weight is scaled to a learned magnitude. As in the paper, the norm is detached."""

    def forward(self, inputs: Any) -> Tensor:
        if self.disable_adapters:
            return super().forward(inputs)
        base, dropout = self.base_layer, self.lora_dropout[ADAPTER]
        rows = inputs.to(base.weight.dtype).flatten(0, -2)
        outputs, dropped = base(rows), dropout(rows)
        frozen = base(dropped) if self.training and isinstance(dropout, nn.Dropout) else outputs
        frozen = frozen if base.bias is None else frozen - base.bias.to(frozen.dtype)
        scale = self.lora_magnitude_vector[ADAPTER].weight / row_norms(self)
        # Only the scale's distance from 1 is downcast: near 1 itself, bf16 has steps of 0.4%.
        growth = (scale - 1).to(outputs.dtype)
        adapted = self.add_adapter_to(frozen.clone(), dropped)
        result: Tensor = self.add_adapter_to(outputs + growth * adapted, dropped)
        return result.view(*inputs.shape[:-1], -1)


@torch.no_grad()
def row_norms(layer: Any) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(_merged(*_parts(layer)), dim=1, dtype=torch.float32)
    return norms.clamp(min=TINY)  # A pruned row stays zero.


@torch.no_grad()
def column_norms(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Of the adapted weight. A convolution's column is all that one input channel is multiplied by."""
    merged = _merged(weight, down, up, scale).view(*weight.shape[:2], -1)
    norms: Tensor = torch.linalg.vector_norm(merged, dim=(0, 2), dtype=torch.float32)
    return norms.clamp(min=TINY)


def scale_columns(layer: Any, magnitude: Tensor | None) -> None:
    """Makes a LoRA layer a DoRA with a magnitude for each column, as OneTrainer and LyCORIS can train it."""
    _, down, *_ = parts = _parts(layer)
    start = column_norms(*parts) if magnitude is None else magnitude
    layer.dora_scale = nn.Parameter(start.to(down, copy=True).view(1, -1, *[1] * (down.ndim - 2)))
    layer.register_forward_pre_hook(_with_scaled_inputs)


def _with_scaled_inputs(layer: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if layer.disable_adapters:
        return arguments
    inputs, scale = arguments[0], layer.dora_scale / column_norms(*_parts(layer)).view_as(layer.dora_scale)
    return (inputs + inputs * (scale - 1).to(inputs.dtype),)


def _parts(layer: Any) -> tuple[Tensor, Tensor, Tensor, float]:
    base = layer.base_layer
    weight = base.unpack() if isinstance(base, PackedLinear) else base.weight
    return weight, layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, layer.scaling[ADAPTER]


def _merged(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return weight.flatten(1).addmm(up.flatten(1).to(weight), down.flatten(1).to(weight), alpha=scale)


def make_lean(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = LeanDora if layer.lora_magnitude_vector else LeanLinear


@contextmanager
def adapter_switched_off(model: nn.Module) -> Iterator[None]:
    """Within the block, `model` behaves as its frozen base model.

    PEFT's own `enable_adapters` would also change `requires_grad`, which must not happen within a training step.
    """
    layers: list[Any] = [layer for layer in model.modules() if getattr(layer, "_disable_adapters", None) is False]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
