"""Leaves a frozen model's large weights in their files, and casts each one only when it is used.

A cast at loading time would copy the whole model into host memory: 22 GiB for FLUX.1.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class CastingLinear(nn.Linear):
    """Stores its parameter in the file's dtype. `weight` returns a temporary copy in `cast_dtype`."""

    cast_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        stored: Any = self._parameters["weight"]
        cast: Tensor = stored.to(self.cast_dtype)
        return cast


def defer_casts(model: nn.Module, layers: list[str], dtype: torch.dtype) -> None:
    """Makes `model` compute as if loaded in `dtype`. The weights of `layers` are cast on use, and all others now."""
    # transformers keeps these in fp32, since they overflow in fp16.
    in_fp32 = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else set()

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if in_fp32.intersection(name.split(".")) else dtype

    deferred = {f"{name}.weight" for name in layers}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in deferred and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype_of(name))
    for name in layers:
        layer: Any = model.get_submodule(name)
        layer.__class__, layer.cast_dtype = CastingLinear, dtype_of(name)


class NoCopyInCat(TorchFunctionMode):
    """diffusers' converter passes a third of FLUX.1's weights through `torch.cat([weight])`, which copies them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.cat and len(args[0]) == 1:
            return args[0][0]
        return function(*args, **(kwargs or {}))
