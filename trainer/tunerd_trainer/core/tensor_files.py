"""Safetensors files that may be larger than host memory. The library's own writer needs every tensor at once."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def tensor_reader(path: Path) -> Callable[[str], Tensor]:
    """Reads with pread, since Linux refuses to mmap a file that is larger than its memory."""
    read: Callable[[str], Tensor] = safe_open(path, "pt", backend="pread").get_tensor
    return read


def tensor_names(path: Path) -> list[str]:
    return list(safe_open(path, "pt", backend="pread").keys())


def tensor_outlines(path: Path) -> dict[str, Tensor]:
    """Each tensor's shape and dtype, as a tensor on the meta device."""
    file, dtypes = safe_open(path, "pt", backend="pread"), {name: dtype for dtype, name in TYPE_NAMES.items()}
    slices = {name: file.get_slice(name) for name in tensor_names(path)}
    return {
        name: torch.empty(each.get_shape(), dtype=dtypes[each.get_dtype()], device="meta")
        for name, each in slices.items()
    }


def is_finite(tensor: Tensor) -> bool:
    """Checks the min and max, which propagate NaN. `isfinite` would allocate several masks of the tensor's size."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(map(math.isfinite, torch.aminmax(tensor.detach())))


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], fetch: Callable[[str, Tensor], Tensor], metadata: Mapping[str, str] = {}
) -> str:
    """Writes one tensor at a time, as `fetch` copies it to the host. Returns the file's SHA-256."""
    keys = sorted(tensors, key=lambda key: (-tensors[key].element_size(), key))  # So that each is aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key in keys:
        tensor = tensors[key]
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[key] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256(head := len(text).to_bytes(8, "little") + text)
    with path.open("wb") as file:
        file.write(head)
        for key in keys:
            data = fetch(key, tensors[key]).reshape(-1).view(torch.uint8).numpy().data
            file.write(data)
            digest.update(data)
    return digest.hexdigest()
