"""The formats of `model.quantization`.

A library only chooses a weight's values and scales. They are unpacked here, in plain operations that the compiler
fuses into one kernel, and that need no extension to be built.
"""

from functools import partial

import torch
from torch import Tensor, nn

from tunerd_trainer.core.imports import import_bitsandbytes, import_torchao
from tunerd_trainer.models.quantization import Pack, Packed
from tunerd_trainer.models.w8a8 import pack_fp8, pack_int8

GROUP = 64


def unquantized(weight: Tensor) -> Packed:
    return Packed({"values": weight}, _as_stored)


def _as_stored(values: Tensor) -> Tensor:
    return values


def _quanto_8_bits(type_name: str, weight: Tensor) -> Packed:
    from optimum import quanto

    qtype = quanto.qtypes[type_name]
    scale = quanto.AbsmaxOptimizer()(weight, qtype, axis=0)
    return _scaled_bytes(quanto.quantize_weight(weight, qtype, 0, scale, optimized=False)._data, scale)


def _torchao(config_name: str, weight: Tensor) -> Packed:
    quantization = import_torchao().quantization
    holder = nn.Linear(1, 1, bias=False, device="meta")
    holder.weight = nn.Parameter(weight, requires_grad=False)
    quantization.quantize_(holder, getattr(quantization, config_name)(set_inductor_config=False))
    return _scaled_bytes(holder.weight.qdata, holder.weight.scale)  # type: ignore[attr-defined]


def _scaled_bytes(values: Tensor, scale: Tensor) -> Packed:
    unpack = _unpack_fp8 if values.is_floating_point() else _unpack_int8
    return Packed({"values": values.view(torch.int8), "scale": scale}, unpack)


def _unpack_int8(values: Tensor, scale: Tensor) -> Tensor:
    return scale * values


def _unpack_fp8(values: Tensor, scale: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return scale * values.view(torch.float8_e4m3fn).to(scale.dtype)
    # Triton has no fp8 before compute capability 8.9. Shifted into an fp16, the same bits are a 256th of the value.
    bits = (values.to(torch.int16) << 7) & ~0x4000
    return scale * (256 * bits.view(torch.float16).float())


def _quanto_4_bits(weight: Tensor) -> Packed:
    from optimum import quanto

    group = next(size for size in (GROUP, 32, 16) if weight.shape[1] % size == 0)
    scale, shift = quanto.MaxOptimizer()(weight, quanto.qint4, axis=0, group_size=group)
    values = torch.ops.quanto.quantize_affine(weight, 4, 0, group, scale, shift)
    low, high = values.chunk(2, dim=1)  # Each byte has a value from both halves of its group.
    return Packed({"values": low + 16 * high, "scale": scale, "shift": shift}, _unpack_int4)


def _unpack_int4(values: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    offsets = torch.arange(0, 8, 4, dtype=torch.uint8, device=values.device)
    return scale[..., None] * ((values[:, None] >> offsets[:, None]) & 15) - shift[..., None]


def _nf4(weight: Tensor) -> Packed:
    values, state = import_bitsandbytes().functional.quantize_4bit(weight, blocksize=GROUP, quant_type="nf4")
    return Packed({"values": values, "scale": state.absmax}, partial(_unpack_nf4, tuple(weight.shape), weight.dtype))


def _unpack_nf4(shape: tuple[int, ...], dtype: torch.dtype, values: Tensor, scale: Tensor) -> Tensor:
    weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit.default(values, scale, GROUP, "nf4", shape, dtype)
    return weight


PACKERS: dict[str, Pack] = {
    "int8-quanto": partial(_quanto_8_bits, "qint8"),
    "int4-quanto": _quanto_4_bits,
    "fp8-quanto": partial(_quanto_8_bits, "qfloat8_e4m3fn"),
    "int8-torchao": partial(_torchao, "Int8WeightOnlyConfig"),
    "fp8-torchao": partial(_torchao, "Float8WeightOnlyConfig"),
    "nf4-bnb": _nf4,
    "int8-w8a8": pack_int8,
    "fp8-w8a8": pack_fp8,
}
