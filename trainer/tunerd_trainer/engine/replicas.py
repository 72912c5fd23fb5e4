"""Data parallelism: every process has all the weights, and the gradients are summed during the last backward pass."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.graph import get_gradient_edge

from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.distribution import Accumulate, Distribution
from tunerd_trainer.engine.passes import BackwardError, DoesNotFitError
from tunerd_trainer.engine.ranks import Ranks
from tunerd_trainer.models.modules import Modules

CHUNK_BYTES = 2**25  # Small gradients are all-reduced together, in a buffer of about this size.
CHUNKS_IN_FLIGHT = 2


class Replicas(Distribution):
    def __init__(self, modules: Modules, ranks: Ranks) -> None:
        super().__init__(modules, ranks)
        self._chunks = list(_chunks(reversed(self.parameters.values())))  # About as the backward pass reaches them.
        self._reduction: _Reduction | None = None
        for weight in self.parameters.values():
            weight.register_post_accumulate_grad_hook(self._on_gradient)

    def gradient(self, accumulate: Accumulate, share: Sequence[Microbatch]) -> Tensor:
        """If any process raises `DoesNotFitError` or `BackwardError`, all do, so that all can redo the step."""
        reduction, oom, failure = _Reduction(self._chunks), [0, 0, 0, 0], ""
        try:
            loss = accumulate(share[:-1])
            self._reduction = reduction
            loss += accumulate(share[-1:])
        except DoesNotFitError as error:
            oom = [error.samples, *error.bucket]
        except BackwardError as error:
            failure = str(error)
        finally:
            self._reduction = None
        reduction.finish()  # Even after an error, since the others may have sent more chunks.
        has_failed, samples, *bucket = self.ranks.all_max([int(bool(failure)), *oom])
        if has_failed:
            raise BackwardError(failure or "The backward pass failed in another process.")
        if samples:
            raise DoesNotFitError(Shape(*bucket), samples)
        distributed.all_reduce(loss)
        return loss

    def _on_gradient(self, weight: Tensor) -> None:
        if self._reduction:
            self._reduction.add(weight)


class _Reduction:
    """Sums one step's gradients. Every process sends the same chunks in the same order, each once it is complete."""

    def __init__(self, chunks: Sequence[list[Tensor]]) -> None:
        self._unsent, self._in_flight = deque(chunks), deque[tuple[list[Tensor], Tensor, Any]]()
        self._awaited: set[Tensor] | None = None

    def add(self, weight: Tensor) -> None:
        if self._awaited is None:  # Not every weight gets a gradient, and only a running backward pass can tell.
            self._awaited = {each for chunk in self._unsent for each in chunk if _gets_gradient(each)}
        self._awaited.discard(weight)
        while self._unsent and self._awaited.isdisjoint(self._unsent[0]):
            self._send()

    def finish(self) -> None:
        while self._unsent:
            self._send()
        while self._in_flight:
            self._receive()

    def _send(self) -> None:
        if len(self._in_flight) == CHUNKS_IN_FLIGHT:
            self._receive()
        chunk = self._unsent[0]
        flat = torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in chunk])
        self._in_flight.append((chunk, flat, distributed.all_reduce(flat, async_op=True)))
        self._unsent.popleft()

    def _receive(self) -> None:
        chunk, flat, work = self._in_flight.popleft()
        work.wait()
        parts = zip(chunk, flat.split([each.numel() for each in chunk]), strict=True)
        if pairs := [(each.grad, part.view(each.shape)) for each, part in parts if each.grad is not None]:
            torch._foreach_copy_(*zip(*pairs, strict=True))


def _gets_gradient(weight: Tensor) -> bool:
    return bool(torch._C._will_engine_execute_node(get_gradient_edge(weight).node))


def _chunks(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    chunk, size = [], 0
    for weight in weights:
        chunk.append(weight)
        size += weight.nbytes
        if size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
