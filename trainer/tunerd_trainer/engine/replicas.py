"""Data parallelism: every process has all the weights, and the gradients are summed once a step."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, distributed

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.distribution import Accumulate, Distribution
from tunerd_trainer.engine.passes import DoesNotFitError

CHUNK_BYTES = 2**26  # Small gradients are all-reduced together, in a buffer of about this size.


class Replicas(Distribution):
    def gradient(self, accumulate: Accumulate, share: Sequence[Microbatch]) -> Tensor:
        """If any process runs out of memory, all raise the same `DoesNotFitError`."""
        try:
            loss, oom = accumulate(share), [0, 0, 0]
        except DoesNotFitError as error:
            oom = [error.samples, *error.bucket]
        samples, *bucket = self.ranks.all_max(oom)
        if samples:
            raise DoesNotFitError(Size(*bucket), samples)
        distributed.all_reduce(loss)
        for chunk in _chunks(self.gradients()):
            distributed.all_reduce(flat := torch.cat([each.flatten() for each in chunk]))
            parts = flat.split([each.numel() for each in chunk])
            torch._foreach_copy_(chunk, [part.view(each.shape) for part, each in zip(parts, chunk, strict=True)])
        return loss


def _chunks(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    chunk, size = [], 0
    for tensor in tensors:
        chunk.append(tensor)
        size += tensor.nbytes
        if size >= CHUNK_BYTES or tensor is tensors[-1]:
            yield chunk
            chunk, size = [], 0
