"""Keeps some blocks' frozen weights in pinned host memory, and copies each block to the device just ahead of its use.

The blocks take turns in two buffers on the device: while one computes, a second stream fills the other. A layer's
tensors are fixed views of its block's buffer, so compiled and recomputed blocks need not know. Nothing is copied back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from tunerd_trainer.core.choices import OFFLOAD_BUFFERS, PINNED_SLAB_BYTES, pinned_bytes, spread_evenly
from tunerd_trainer.models.quantization import Pack, Packed, PackedLinear

ALIGNMENT = 512


class PinnedMemory:
    """torch rounds each pinned allocation up to a power of two, so weights share slabs of such sizes."""

    def __init__(self) -> None:
        self.pinned_bytes = 0
        self._unused: list[Tensor] = []  # The free end of each slab.

    def copy_of(self, tensor: Tensor) -> Tensor:
        return _viewed_as(tensor, self.allocate(tensor.nbytes, pinned=tensor.is_cuda)).copy_(tensor)

    def allocate(self, size: int, *, pinned: bool) -> Tensor:
        """Takes `size` bytes from the first slab with room. Slabs double in size, so that a small model pins little."""
        if not any(len(end) >= size for end in self._unused):
            slab = 1 << (max(size, min(self.pinned_bytes, PINNED_SLAB_BYTES)) - 1).bit_length()
            self._unused.append(torch.empty(slab, dtype=torch.uint8, pin_memory=pinned))
            self.pinned_bytes += slab
        index, end = next((index, end) for index, end in enumerate(self._unused) if len(end) >= size)
        self._unused[index] = end[_aligned(size) :]
        return end[:size]


class Offloader:
    """Offloads `count` of the blocks, which are in the order in which they run."""

    def __init__(self, blocks: Sequence[nn.Module], count: int, device: torch.device) -> None:
        self._blocks, self._device, self._pinned = blocks, device, PinnedMemory()
        self.offloaded = spread_evenly(blocks, count)
        self._prefetcher: _Prefetcher | None = None

    def pack(self, pack: Pack, weight: Tensor) -> Packed:
        """The `Pack` for the layers of the `offloaded` blocks. It packs on the device, and moves the result off."""
        packed = pack(weight)
        return packed._replace(buffers={name: self._pinned.copy_of(each) for name, each in packed.buffers.items()})

    def start(self) -> None:
        """Call it once the layers are packed."""
        self._prefetcher = _Prefetcher(self.offloaded, self._device) if self.offloaded else None

    @property
    def count(self) -> int:
        return len(self.offloaded)

    def most_blocks(self, host_bytes: float) -> int:
        """The largest count for `offload_more` that pins no more than `host_bytes`."""
        sizes = (sum(each.nbytes for each in _tensors_of(block)) for block in (*self.offloaded, *self._resident()))
        return sum(pinned_bytes(total) <= host_bytes for total in accumulate(sizes))

    def offload_more(self, count: int) -> None:
        """Offloads further blocks, up to `count` in all."""
        if not (added := self._resident()[: max(0, count - self.count)]):
            return
        if self._prefetcher:
            self._prefetcher.remove()
        for block in added:
            _set_buffers(block, list(map(self._pinned.copy_of, _tensors_of(block))))
        self.offloaded, self._prefetcher = [each for each in self._blocks if each in (*self.offloaded, *added)], None
        self.start()

    def _resident(self) -> list[nn.Module]:
        return [block for block in self._blocks if block not in self.offloaded]


@dataclass
class _Buffer:
    memory: Tensor
    block: int | None = None  # The block that it has, or will have once the device reaches `filled`.
    filled: Any = None


class _Prefetcher:
    """Blocks may run in any order. Only one that follows its neighbour finds its weights already there."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self._device, self._streams = device, torch.cuda if device.type == "cuda" else torch.cpu
        self._stream, self._running = self._streams.Stream(device), -1
        self._on_host = list(map(_tensors_of, blocks))
        size = max(sum(_aligned(tensor.nbytes) for tensor in tensors) for tensors in self._on_host)
        self._buffers = [_Buffer(torch.empty(size, dtype=torch.uint8, device=device)) for _ in range(OFFLOAD_BUFFERS)]
        for buffer in self._buffers if device.type == "cuda" else ():
            buffer.memory.record_stream(self._stream)
        self._on_device = [self._views_for(index) for index in range(len(blocks))]
        self._blocks, self._hooks = blocks, list[RemovableHandle]()
        for index, (block, views) in enumerate(zip(blocks, self._on_device, strict=True)):
            # `data` has its own version counter. Autograd would take a refill for a change to a saved tensor.
            _set_buffers(block, [view.data for view in views])
            self._hooks.append(block.register_forward_pre_hook(partial(self._before_forward, index)))
            self._hooks.append(block.register_forward_hook(partial(self._after_forward, index), with_kwargs=True))

    def remove(self) -> None:
        """Leaves the layers with their tensors on the host."""
        for hook in self._hooks:
            hook.remove()
        for block, tensors in zip(self._blocks, self._on_host, strict=True):
            _set_buffers(block, tensors)

    def _before_forward(self, index: int, *call: object) -> None:
        self._begin(index, index + 1)

    def _after_forward(self, index: int, block: nn.Module, args: object, kwargs: object, outputs: object) -> None:
        """Autograd runs the latest operations first, so a block's backward pass ends before an earlier one's begins."""
        passed_through = set(map(id, tree_leaves((args, kwargs))))
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.requires_grad and id(output) not in passed_through:
                output.register_hook(lambda gradient: self._begin(index, index - 1))

    def _begin(self, index: int, following: int) -> None:
        if index == self._running:  # Its recomputation, or the gradient of its other output.
            return
        self._streams.current_stream(self._device).wait_event(self._fill(index).filled)
        self._running = index
        if 0 <= following < len(self._on_host):
            self._fill(following)

    @torch.no_grad()
    def _fill(self, index: int) -> _Buffer:
        buffer = self._buffer_of(index)
        if buffer.block != index:
            # All work of the block that had the buffer is queued by now, and must end before it is overwritten.
            self._stream.wait_stream(self._streams.current_stream(self._device))
            with self._streams.stream(self._stream):
                for view, tensor in zip(self._on_device[index], self._on_host[index], strict=True):
                    view.copy_(tensor, non_blocking=True)
            buffer.block, buffer.filled = index, self._stream.record_event()
        return buffer

    def _buffer_of(self, index: int) -> _Buffer:
        return self._buffers[index % OFFLOAD_BUFFERS]

    def _views_for(self, index: int) -> list[Tensor]:
        memory, tensors = self._buffer_of(index).memory, self._on_host[index]
        starts = accumulate((_aligned(tensor.nbytes) for tensor in tensors), initial=0)
        return [_viewed_as(tensor, memory[start:]) for tensor, start in zip(tensors, starts, strict=False)]


def _tensors_of(block: nn.Module) -> list[Tensor]:
    return [layer._buffers[name] for layer, name in _packed_buffers(block)]


def _set_buffers(block: nn.Module, tensors: Sequence[Tensor]) -> None:
    for (layer, name), tensor in zip(_packed_buffers(block), tensors, strict=True):
        layer._buffers[name] = tensor


def _packed_buffers(block: nn.Module) -> list[tuple[Any, str]]:
    return [(layer, name) for layer in block.modules() if isinstance(layer, PackedLinear) for name in layer._buffers]


def _viewed_as(tensor: Tensor, memory: Tensor) -> Tensor:
    return memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
