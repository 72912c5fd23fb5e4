"""Quantizes a frozen model's linear layers.

Each library supplies only its format. The arithmetic is ours and the same for all: unpack a layer's weight, use it,
and drop it, in the forward and again in the backward pass. So the gradients are exactly those of the unpacked model,
nothing of full size is kept between the passes, and no kernel has to be built.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tunerd_trainer.core.choices import Weights
from tunerd_trainer.core.imports import import_bitsandbytes, import_torchao, no_warnings
from tunerd_trainer.models.deferred_casts import CastingLinear

GROUP = 64


class Packed(NamedTuple):
    """A frozen weight as it is stored. `unpack(**buffers)` restores the weight, and captures no tensor itself."""

    buffers: dict[str, Tensor]
    unpack: Callable[..., Tensor]


Pack = Callable[[Tensor], Packed]


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, unpack: Callable[[], Tensor], bias: Tensor | None) -> Tensor:
        ctx.unpack = unpack
        return nn.functional.linear(inputs, unpack(), bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (gradient,) = gradients
        bias_gradient = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return gradient @ ctx.unpack().to(gradient.dtype), None, bias_gradient


class PackedLinear(nn.Module):
    """Build it on its final device: a later `to` would move offloaded buffers off the host."""

    def __init__(self, linear: nn.Linear, pack: Pack, device: torch.device) -> None:
        super().__init__()
        weight, bias = linear.weight.detach(), linear.bias
        buffers, self._unpack = pack(weight.to(device))
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.bias = None if bias is None else nn.Parameter(bias.detach().to(device), bias.requires_grad)
        self.weight = torch.empty(0, dtype=weight.dtype, device=device)  # Some models ask for its dtype.

    def unpack(self) -> Tensor:
        return self._unpack(**self._buffers)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _PackedProduct.apply(inputs.to(self.weight.dtype), self.unpack, self.bias)  # type: ignore[no-untyped-call]
        return outputs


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
    """Moves a model from the host to `device`, where only one layer at a time is unquantized."""
    if not (names := quantizable_layers(model)):
        raise ValueError(f"{type(model).__name__} has no frozen layer to quantize")
    linears: dict[str, Any] = {name: model.get_submodule(name) for name in names}
    for name in names:
        model.set_submodule(name, nn.Identity())
    model.to(device)  # Before the packed layers are added, since offloaded ones must stay on the host.
    for name in names:
        model.set_submodule(name, PackedLinear(linears.pop(name), pack, device))


def _quanto(type_name: str, weight: Tensor) -> Packed:
    quanto = _import_quanto()
    qtype = quanto.qtypes[type_name]
    if qtype.bits == 8:
        scale, shift, group = quanto.AbsmaxOptimizer()(weight, qtype, axis=0), None, None
    else:
        group = next(size for size in (GROUP, 32, 16) if weight.shape[1] % size == 0)
        scale, shift = quanto.MaxOptimizer()(weight, qtype, axis=0, group_size=group)
    # The "optimized" layouts are for kernels that must be built with nvcc, and are slow to dequantize.
    return _packed_subclass(quanto.quantize_weight(weight, qtype, 0, scale, shift, group, optimized=False))


@cache
def _import_quanto() -> Any:
    """By default, quanto builds a C++ or CUDA extension inside its own folder, just to split bytes in two."""
    from optimum import quanto

    def split_bytes(packed: Tensor, bits: int) -> Tensor:
        return torch.cat([(packed // 2**shift) % 2**bits for shift in range(0, 8, bits)])

    quanto.portable_kernels = kernels = torch.library.Library("quanto", "IMPL")  # Freeing it unregisters the kernels.
    with no_warnings():
        for backend in ("CPU", "CUDA", "MPS"):
            kernels.impl("unpack", split_bytes, backend, allow_override=True)
    return quanto


def _torchao(config_name: str, weight: Tensor) -> Packed:
    quantization = import_torchao().quantization
    holder = nn.Linear(1, 1, bias=False, device="meta")
    holder.weight = nn.Parameter(weight, requires_grad=False)
    quantization.quantize_(holder, getattr(quantization, config_name)(set_inductor_config=False))
    return _packed_subclass(holder.weight.detach())


def _packed_subclass(quantized: Tensor) -> Packed:
    return Packed({"quantized": quantized}, lambda quantized: quantized.dequantize())


def _nf4(weight: Tensor) -> Packed:
    functions = import_bitsandbytes().functional
    packed, state = functions.quantize_4bit(weight, blocksize=GROUP, quant_type="nf4")
    state_of = partial(functions.QuantState, shape=weight.shape, dtype=weight.dtype, blocksize=GROUP, quant_type="nf4")
    buffers = {"packed": packed, "absmax": state.absmax}
    return Packed(buffers, lambda packed, absmax: functions.dequantize_4bit(packed, state_of(absmax)))


PACKERS: dict[str, Pack] = {
    "int8-quanto": partial(_quanto, "qint8"),
    "int4-quanto": partial(_quanto, "qint4"),
    "fp8-quanto": partial(_quanto, "qfloat8_e4m3fn"),
    "int8-torchao": partial(_torchao, "Int8WeightOnlyConfig"),
    "fp8-torchao": partial(_torchao, "Float8WeightOnlyConfig"),
    "nf4-bnb": _nf4,
}
