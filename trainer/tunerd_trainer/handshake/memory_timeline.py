"""Counts the memory that fake tensors would use if they were real."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class MemoryTimeline(TorchDispatchMode):
    """Tracks the live and peak bytes allocated, not counting the storages of `existing`."""

    def __init__(self, existing: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known = {id(tensor.untyped_storage()) for tensor in existing}
        self.live = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Tensor) and id(storage := output.untyped_storage()) not in self._known:
                self._known.add(id(storage))
                self.live += storage.nbytes()
                self.peak = max(self.peak, self.live)
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return result

    def _free(self, key: int, size: int) -> None:
        self._known.remove(key)
        self.live -= size


class CudaAutocast(TorchFunctionMode):
    """Imitates CUDA's autocast, which runs these functions in fp32. The CPU's, which the dry run uses, does not."""

    IN_FP32 = frozenset(
        {"layer_norm", "group_norm", "rms_norm", "interpolate", "softmax", "pow", "__pow__", "rsqrt", "exp"}
    )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in self.IN_FP32 and torch.is_autocast_enabled("cpu"):
            args, kwargs = [_widen(value) for value in args], {name: _widen(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value
