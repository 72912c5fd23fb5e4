"""The product of two int8 or two fp8 matrices, by each device's own kernel.

It is one operator to the compiler, so that the kernels' limits on shapes need no further graphs.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

# On CUDA, `_int_mm` needs more than 16 rows, and multiples of 8 for the other sides. `_scaled_mm` needs ones of 16.
MIN_ROWS, SIDE_MULTIPLE = 32, 16


def int8_weight_limit(device: torch.device) -> int:
    """Without VNNI, an x86 CPU adds pairs of products in 16 bits, which overflow unless the weights have only 7."""
    return 63 if _lacks_vnni(device) else 127


@torch.library.custom_op("tunerd::matmul_8bit", mutates_args=())
def matmul_8bit(rows: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """`rows @ weight.T` if `transposed`, or else `rows @ weight`. `weight` is contiguous."""
    if not weight.is_floating_point() and _lacks_vnni(rows.device):
        return _by_onednn(rows, weight, transposed)
    if not weight.is_floating_point() and rows.device.type == "cpu":
        return torch._int_mm(rows.contiguous(), weight.T if transposed else weight)
    return by_tensor_cores(rows, weight if transposed else weight.T)


@matmul_8bit.register_fake
def _(rows: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    is_float = weight.is_floating_point() or _lacks_vnni(rows.device)
    shape = (rows.shape[0], weight.shape[0 if transposed else 1])
    return rows.new_empty(shape, dtype=torch.float32 if is_float else torch.int32)


def by_tensor_cores(rows: Tensor, columns: Tensor) -> Tensor:
    """`rows @ columns.T`. cuBLAS needs both to be contiguous, so the backward pass copies the transposed weight."""
    height, width = len(rows), len(columns)
    rows, columns = _padded(rows, max(height, MIN_ROWS)), _padded(columns, width + -width % SIDE_MULTIPLE)
    if rows.is_floating_point():
        one = torch.ones((), device=rows.device)  # Scales for each row are slower here than in the next kernel.
        with torch.autocast("cpu", enabled=False):  # A CPU emulates it with a product that would overflow in fp16.
            product = torch._scaled_mm(rows, columns.T, one, one, out_dtype=torch.float32)
    else:
        product = torch._int_mm(rows, columns.T)
    return product[:height, :width].contiguous()


def _padded(matrix: Tensor, height: int) -> Tensor:
    missing = (0, -matrix.shape[1] % SIDE_MULTIPLE, 0, height - len(matrix))
    return (pad(matrix.view(torch.int8), missing).view(matrix.dtype) if any(missing) else matrix).contiguous()


def _by_onednn(rows: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """On such a CPU, `_int_mm` is a plain loop, 30 times slower than fp32. oneDNN is fastest on unsigned rows."""
    onednn, unsigned = torch.ops.onednn, rows.contiguous().view(torch.uint8) ^ 128
    packed = onednn.qlinear_prepack(weight, list(rows.shape)) if transposed else weight.to_mkldnn()
    unscaled = (torch.ones(1, device=rows.device), torch.zeros(1, dtype=torch.long, device=rows.device))
    product: Tensor = onednn.qlinear_pointwise(
        unsigned, 1.0, 128, packed, *unscaled, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return product


@cache
def _lacks_vnni(device: torch.device) -> bool:
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx2")) and not features.get("avx512_vnni")
