"""Counts the memory that fake tensors would use if they were real."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class LiveBytes(NamedTuple):
    fixed: int
    growing: int  # The bytes that are in proportion to the number of samples.

    def scaled(self, share: float) -> int:
        return self.fixed + round(self.growing * share)


class MemoryTimeline(TorchDispatchMode):
    """Records the live bytes after each allocation, not counting the storages of `existing`.

    A tensor grows with the batch if it is computed from an input and is not a weight's gradient. So one pass also gives
    the peak of every smaller batch, even where a denoiser loops over its samples.
    """

    def __init__(self, existing: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._grows = {id(tensor.untyped_storage()): False for tensor in existing}
        self._gradient_shapes = {tuple(sorted(tensor.shape)) for tensor in existing if tensor.requires_grad}
        self.live = LiveBytes(0, 0)
        self._history: list[LiveBytes] = []

    def add(self, tensor: Tensor, grows: bool = True) -> Tensor:
        if (key := id(storage := tensor.untyped_storage())) not in self._grows:
            self._grows[key] = grows
            self._count(storage.nbytes(), grows)
            self._history.append(self.live)
            weakref.finalize(storage, self._free, key, storage.nbytes())
        return tensor

    def peak(self, share: float = 1) -> int:
        return max(usage.scaled(share) for usage in self._history)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        from_input = any(self._grows.get(id(tensor.untyped_storage())) for tensor in tensors_in(args))
        for output in tensors_in([result]):
            is_gradient = not torch.is_grad_enabled() and tuple(sorted(output.shape)) in self._gradient_shapes
            self.add(output, from_input and not is_gradient)
        return result

    def _free(self, key: int, size: int) -> None:
        self._count(-size, self._grows.pop(key))

    def _count(self, size: int, grows: bool) -> None:
        fixed, growing = self.live
        self.live = LiveBytes(fixed, growing + size) if grows else LiveBytes(fixed + size, growing)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, tuple | list) else (value,)))
    return [each for each in flat if isinstance(each, Tensor)]


class RealIndices(TorchDispatchMode):
    """Among fake tensors, gives masks and indices their real values, since a denoiser may take its layout from them."""

    DTYPES = (torch.bool, torch.int64)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in([*args, *kwargs.values()])
        dtypes = [each.dtype for each in inputs] or [kwargs.get("dtype")]
        if all(dtype in self.DTYPES for dtype in dtypes) and not any(isinstance(each, FakeTensor) for each in inputs):
            with unset_fake_temporarily():
                return operation(*args, **kwargs)
        if operation is torch.ops.aten.index.Tensor:  # The shape of the result depends on a mask's values.
            args = (args[0], [index for each in args[1] for index in _as_indices(each)])
        return operation(*args, **kwargs)


def _as_indices(index: Tensor | None) -> Sequence[Tensor | None]:
    if index is None or index.dtype != torch.bool or isinstance(index, FakeTensor):
        return [index]
    with unset_fake_temporarily():
        return index.nonzero(as_tuple=True)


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
