"""Frozen layers that multiply in 8 bits, in the forward and in the backward pass.

A weight has a scale for each output channel. Inputs and gradients get one for each token, so that a sample's result
does not depend on its microbatch. For int8, the input channels are first rotated in groups by a Hadamard matrix, and
the weight likewise. That leaves their product unchanged, but spreads an outlier channel over its group.
"""

from functools import cache, reduce

import torch
from torch import Tensor

from tunerd_trainer.models.matmul_8bit import int8_weight_limit, matmul_8bit
from tunerd_trainer.models.quantization import Packed, Products

FP8 = torch.float8_e4m3fn
LIMITS = {torch.int8: 127, FP8: 448}


def pack_int8(weight: Tensor) -> Packed:
    return _packed(*_quantize_rows(rotate(weight.float()), torch.int8, int8_weight_limit(weight.device)))


def pack_fp8(weight: Tensor) -> Packed:
    return _packed(*_quantize_rows(weight, FP8, LIMITS[FP8]))


def _packed(values: Tensor, scale: Tensor) -> Packed:
    return Packed({"values": values, "scale": scale}, _unpack, Products(_forward, _backward))


def _unpack(values: Tensor, scale: Tensor) -> Tensor:
    return _rotated_for(values, values.float() * scale)


def _forward(rows: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    quantized, row_scale = _quantize_rows(_rotated_for(values, rows), values.dtype, LIMITS[values.dtype])
    outputs: Tensor = matmul_8bit(quantized, values, True) * row_scale
    return outputs.mul_(scale.T)


def _backward(gradient: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    # This product sums over the output channels, so their scales cannot be applied after it.
    quantized, row_scale = _quantize_rows(gradient * scale.T, values.dtype, LIMITS[values.dtype])
    return _rotated_for(values, (matmul_8bit(quantized, values, False) * row_scale).to(gradient.dtype))


def _quantize_rows(rows: Tensor, dtype: torch.dtype, limit: int) -> tuple[Tensor, Tensor]:
    """A row that is not finite gets such a scale, so that its overflow still shows in the product."""
    scale = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / limit
    scaled = rows * scale.reciprocal()
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype), scale


def _rotated_for(values: Tensor, rows: Tensor) -> Tensor:
    """In fp8, each number has its own exponent, so outliers do no harm."""
    return rows if values.is_floating_point() else rotate(rows)


@torch.library.custom_op("tunerd::rotate", mutates_args=())
def rotate(rows: Tensor) -> Tensor:
    """Its own inverse. As one operator, it is computed once for q, k and v in a compiled block."""
    hadamard = _hadamard(3 if rows.shape[1] % 64 == 0 else 2, rows.dtype, rows.device)
    rotated = rows.new_empty(rows.shape)
    torch.mm(rows.reshape(-1, len(hadamard)), hadamard, out=rotated.view(-1, len(hadamard)))
    return rotated


rotate.register_fake(lambda rows: rows.new_empty(rows.shape))


@cache
def _hadamard(power: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of size 4**power. Unlike Sylvester's, it has no row of equal signs, which would make an outlier of the mean."""
    return reduce(torch.kron, [0.5 - torch.eye(4, dtype=dtype, device=device)] * power)
