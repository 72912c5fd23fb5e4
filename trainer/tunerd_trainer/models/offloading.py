"""Keeps frozen weights in pinned host memory, and copies each to the device when it is used.

diffusers' group offloading would also move the adapter, and offload weights before the backward pass.
"""

import torch
from torch import Tensor

from tunerd_trainer.core.choices import PINNED_SLAB_BYTES
from tunerd_trainer.models.quantization import Packed

ALIGNMENT = 512


class Offloader:
    """A `Pack`. torch rounds each pinned allocation up to a power of two, so weights share slabs of such sizes."""

    def __init__(self) -> None:
        self.pinned_bytes = 0
        self._unused: list[Tensor] = []  # The free end of each slab.

    def __call__(self, weight: Tensor) -> Packed:
        device = weight.device
        kept = self.allocate(weight.nbytes, pinned=weight.is_cuda).view(weight.dtype).view(weight.shape).copy_(weight)
        return Packed({"offloaded": kept}, lambda offloaded: offloaded.to(device, non_blocking=True))

    def allocate(self, size: int, *, pinned: bool) -> Tensor:
        """Takes `size` bytes from the first slab with room. Slabs double in size, so that a small model pins little."""
        if not any(len(end) >= size for end in self._unused):
            slab = 1 << (max(size, min(self.pinned_bytes, PINNED_SLAB_BYTES)) - 1).bit_length()
            self._unused.append(torch.empty(slab, dtype=torch.uint8, pin_memory=pinned))
            self.pinned_bytes += slab
        index, end = next((index, end) for index, end in enumerate(self._unused) if len(end) >= size)
        self._unused[index] = end[size + -size % ALIGNMENT :]
        return end[:size]
