"""Replaces a frozen model's linear layers with ones that store their weights packed.

A weight-only format is unpacked, used and dropped, in the forward and again in the backward pass. So the gradients are
exactly those of the unpacked model, and nothing of full size is kept between the passes.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tunerd_trainer.core.choices import Weights
from tunerd_trainer.models.deferred_casts import CastingLinear


class Products(NamedTuple):
    """Multiply rows by a weight without unpacking it. Each takes the rows and then the weight's buffers."""

    forward: Callable[..., Tensor]  # rows @ weight.T
    backward: Callable[..., Tensor]  # rows @ weight


class Packed(NamedTuple):
    """A frozen weight as plain tensors. The functions capture no tensor, so that alike blocks compile to one graph."""

    buffers: dict[str, Tensor]
    unpack: Callable[..., Tensor]  # From the buffers, the weight's values in order, in any shape and dtype.
    products: Products | None = None


Pack = Callable[[Tensor], Packed]


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: "PackedLinear", bias: Tensor | None) -> Tensor:
        ctx.layer = layer
        if not layer.products:
            return nn.functional.linear(rows, layer.unpack(), None if bias is None else bias.to(rows.dtype))
        outputs = layer.products.forward(rows, **layer._buffers)
        return (outputs if bias is None else outputs + bias).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (gradient,), layer = gradients, ctx.layer
        bias_gradient = gradient.sum(0) if ctx.needs_input_grad[2] else None
        if not ctx.needs_input_grad[0]:
            return None, None, bias_gradient
        if not layer.products:
            return gradient @ layer.unpack(), None, bias_gradient
        return layer.products.backward(gradient, **layer._buffers), None, bias_gradient


class PackedLinear(nn.Module):
    """Build it on its final device: a later `to` would cast its scales, and detach an offloaded layer's buffers."""

    def __init__(self, linear: nn.Linear, pack: Pack, device: torch.device) -> None:
        super().__init__()
        weight, bias = linear.weight.detach(), linear.bias
        buffers, self._unpack, self.products = pack(weight.to(device))
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.bias = None if bias is None else nn.Parameter(bias.detach().to(device), bias.requires_grad)
        self.out_features, self.in_features = weight.shape
        self.weight = torch.empty(0, dtype=weight.dtype, device=device)  # Some models ask for its dtype.

    def unpack(self) -> Tensor:
        return self._unpack(**self._buffers).to(self.weight.dtype).view(self.out_features, self.in_features)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.to(self.weight.dtype).reshape(-1, self.in_features)
        outputs: Tensor = _PackedProduct.apply(rows, self, self.bias)  # type: ignore[no-untyped-call]
        return outputs if inputs.ndim == 2 else outputs.view(*inputs.shape[:-1], self.out_features)


def quantizable_layers(model: nn.Module) -> list[str]:
    """The frozen linear layers in the blocks. The embedders and the output layer are too small and sensitive."""
    return [
        name
        for name, layer in model.named_modules()
        if (type(layer) is nn.Linear or isinstance(layer, CastingLinear))
        and any(part.isdigit() for part in name.split(".")[:-1])
        and not next(layer.parameters()).requires_grad
        and layer.in_features % 16 == 0
    ]


def count_weights(*models: nn.Module) -> Weights:
    total = sum(weight.numel() for model in models for weight in (*model.parameters(), *model.buffers()))
    layers = (model.get_parameter(f"{name}.weight") for model in models for name in quantizable_layers(model))
    quantizable = sum(weight.numel() for weight in layers)
    return Weights(quantizable, total - quantizable)


def quantize_onto(model: nn.Module, pack: Pack, device: torch.device) -> None:
    pack_onto(model, dict.fromkeys(quantizable_layers(model), pack), device)


def pack_onto(model: nn.Module, packs: Mapping[str, Pack], device: torch.device) -> None:
    """Moves a model from the host to `device`, and packs the named layers there, one at a time."""
    if not packs:
        raise ValueError(f"{type(model).__name__} has no frozen layer to quantize")
    linears: dict[str, Any] = {name: model.get_submodule(name) for name in packs}
    for name in packs:
        model.set_submodule(name, nn.Identity())
    model.to(device)  # Before the packed layers are added, since offloaded ones must stay on the host.
    for name, pack in packs.items():
        model.set_submodule(name, PackedLinear(linears.pop(name), pack, device))
