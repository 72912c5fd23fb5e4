"""Counts the operations, bytes and kernels of eager code. It works on fake tensors too."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from tunerd_trainer.handshake.memory_timeline import tensors_in
from tunerd_trainer.handshake.step_time import Work

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.addmm_)
# torch's own counter lacks the CPU's attention. The backward pass computes the scores again.
ATTENTION_PRODUCTS = {
    aten._scaled_dot_product_flash_attention_for_cpu: 2,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 5,
}
WITHOUT_KERNEL = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view)


class WorkCounter(TorchDispatchMode):
    """A product counts as frozen if its right side has one of `frozen_shapes`, in either order."""

    def __init__(self, frozen_shapes: Collection[Sequence[int]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._frozen_shapes = {tuple(sorted(shape)) for shape in frozen_shapes}
        self._forward, self._backward = Counter[str](), Counter[str]()

    @property
    def work(self) -> tuple[Work, Work]:
        """Of the forward and of the backward pass, to which a recomputation belongs."""
        return Work(**self._forward), Work(**self._backward)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = operation(*args, **(kwargs or {})), operation.overloadpacket
        if tensors_in([result]) and not operation.is_view and kind not in WITHOUT_KERNEL:
            counts = self._backward if torch._C._current_graph_task_id() >= 0 else self._forward
            counts.update(kernels=1, **self._work_of(kind, args, kwargs or {}, result))
        return result

    def _work_of(self, kind: Any, args: Any, kwargs: Any, result: Any) -> dict[str, int]:
        if kind in PRODUCTS:
            left, right = args[-2:]
            flops, activations = 2 * left.numel() * right.shape[1], left.numel() + result.numel()
            if tuple(sorted(right.shape)) in self._frozen_shapes:
                return {"frozen_flops": flops, "frozen_activations": activations, "frozen_weights": right.numel()}
            # An adapter's products are so narrow that memory sets their time.
            return {"other_flops": flops, "elementwise_bytes": _bytes_of([*args, result])}
        if kind in ATTENTION_PRODUCTS:
            query, key = args[:2] if ATTENTION_PRODUCTS[kind] == 2 else args[1:3]
            return {"other_flops": 2 * ATTENTION_PRODUCTS[kind] * query.numel() * key.shape[-2]}
        if kind in flop_registry:
            return {"other_flops": flop_registry[kind](*args, **kwargs, out_val=result)}
        return {"elementwise_bytes": _bytes_of([*args, result])}


def _bytes_of(values: Sequence[Any]) -> int:
    """A broadcast dimension is read only once."""
    return sum(
        each.element_size() * math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in tensors_in(values)
    )
