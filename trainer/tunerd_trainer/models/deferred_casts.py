"""Leaves a frozen model's large weights in their files, and casts each one only when it is used.

A cast at loading time would copy the whole model into host memory: 22 GiB for FLUX.1.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class CastingLinear(nn.Linear):
    """Stores its parameter in the file's dtype. `weight` returns a temporary copy in `cast_dtype`."""

    cast_dtype: torch.dtype
    scale: Tensor | None

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        stored: Any = self._parameters["weight"]
        return _cast(stored, self.scale, self.cast_dtype)


def defer_casts(model: nn.Module, layers: list[str], dtype: torch.dtype, scales: Mapping[str, Tensor] = {}) -> None:
    """Makes `model` compute as if loaded in `dtype`. The weights of `layers` are cast on use, and all others now.

    A weight that has one of `scales` is multiplied by it as it is cast.
    """
    dtype_of = partial(loaded_dtype, model, dtype)
    deferred = {f"{name}.weight" for name in layers}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in deferred and tensor.is_floating_point():
            tensor.data = _cast(tensor.data, scales.get(name), dtype_of(name))
    for name in layers:
        layer: Any = model.get_submodule(name)
        layer.__class__, layer.cast_dtype, layer.scale = CastingLinear, dtype_of(name), scales.get(f"{name}.weight")


def loaded_dtype(model: nn.Module, dtype: torch.dtype, name: str) -> torch.dtype:
    """The dtype of the named tensor, once the libraries have loaded `model` in `dtype`."""
    # diffusers always keeps these modules in fp32. transformers does so only in fp16, where they overflow.
    keeps_fp32 = dtype == torch.float16 or hasattr(model, "from_config")
    in_fp32 = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if keeps_fp32 else set()
    return torch.float32 if in_fp32.intersection(name.split(".")) else dtype


def _cast(stored: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (stored if scale is None else stored.float() * scale).to(dtype)
