"""How the trained weights are spread over a run's processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.ranks import Ranks
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.models.modules import Modules

Accumulate = Callable[[Sequence[Microbatch]], Tensor]


class Distribution:
    """One process that has all the weights. `Replicas` and `Shards` override what differs among several."""

    is_sharded = False

    def __init__(self, modules: Modules, ranks: Ranks) -> None:
        self.ranks = ranks
        self.parameters = modules.trained_parameters()  # The tensors that this process's optimizer updates.

    def gradient(self, accumulate: Accumulate, share: Sequence[Microbatch]) -> Tensor:
        """Runs this process's `share`, leaves the whole batch's gradient on `parameters`, and returns its loss."""
        return accumulate(share)

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.parameters.values() if weight.grad is not None]

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm(self.gradients())

    def as_saved(self, name: str, state: Tensor) -> Tensor:
        """The optimizer's `state` for the parameter `name`, in the shape that a checkpoint gives it."""
        return state

    def fetch(self, key: str, tensor: Tensor) -> Tensor:
        """A checkpoint's tensor, whole and on the host."""
        return tensor.detach().to(HOST, copy=True, memory_format=torch.contiguous_format)

    def own_part(self, saved: Tensor) -> Tensor:
        """This process's part of a checkpoint's tensor."""
        return saved

    @contextmanager
    def main_rank_only(self) -> Iterator[None]:
        """Within the block, rank 0 may call the denoiser while the others wait for commands."""
        yield
