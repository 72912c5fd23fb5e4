"""Every process holds the whole denoiser. Each adds up its own microbatches, and they meet once a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn

from tunerd_trainer.data.batches import Microbatch
from tunerd_trainer.data.buckets import Size
from tunerd_trainer.parallel.ranks import Ranks
from tunerd_trainer.training.passes import DoesNotFitError
from tunerd_trainer.training.placement import HOST

Accumulate = Callable[[Sequence[Microbatch]], Tensor]

# Small gradients travel together, in a buffer of about this size.
PARCEL_BYTES = 2**26


class Replicas:
    is_sharded = False

    def __init__(self, denoiser: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        # What this process's optimizer updates.
        self.parameters: dict[str, Tensor] = {
            name: weight for name, weight in denoiser.named_parameters() if weight.requires_grad
        }

    def gradient(self, accumulate: Accumulate, share: Sequence[Microbatch]) -> Tensor:
        """Leaves the whole batch's gradient on `parameters`, and returns its loss.

        If any process runs out of memory, all raise the same `DoesNotFitError`.
        """
        if self._ranks.count == 1:
            return accumulate(share)
        try:
            loss, shortage = accumulate(share), [0, 0, 0]
        except DoesNotFitError as error:
            shortage = [error.samples, *error.bucket]
        samples, *bucket = self._ranks.greatest(shortage)
        if samples:
            raise DoesNotFitError(Size(*bucket), samples)
        distributed.all_reduce(loss)
        for parcel in _parcels(self._gradients()):
            distributed.all_reduce(flat := torch.cat([each.flatten() for each in parcel]))
            parts = flat.split([each.numel() for each in parcel])
            torch._foreach_copy_(parcel, [part.view(each.shape) for part, each in zip(parts, parcel, strict=True)])
        return loss

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm(self._gradients())

    def as_saved(self, name: str, state: Tensor) -> Tensor:
        """The optimizer's `state` for the parameter `name`, in the shape that a checkpoint gives it."""
        return state

    def fetch(self, key: str, tensor: Tensor) -> Tensor:
        """A checkpoint's tensor, whole and on the host."""
        return tensor.detach().to(HOST, copy=True, memory_format=torch.contiguous_format)

    def own_part(self, saved: Tensor) -> Tensor:
        return saved

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within it, the first process may call the denoiser while the others wait for orders."""
        yield

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.parameters.values() if weight.grad is not None]


def _parcels(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    parcel, size = [], 0
    for tensor in tensors:
        parcel.append(tensor)
        size += tensor.nbytes
        if size >= PARCEL_BYTES or tensor is tensors[-1]:
            yield parcel
            parcel, size = [], 0
