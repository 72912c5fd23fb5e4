"""Each process stores a slice of every weight, with its gradient and optimizer state, under torch's FSDP2."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunerd_proto.internal import RankCommand
from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.distribution import Accumulate, Distribution
from tunerd_trainer.engine.ranks import OutOfSyncError, Ranks
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.deferred_casts import loaded_dtype
from tunerd_trainer.models.modules import Modules, blocks_of


def shard(denoiser: nn.Module, block_lists: Collection[str], placement: Placement, ranks: Ranks) -> None:
    """Moves a denoiser from the host to the devices, a block at a time."""
    mesh = init_device_mesh(placement.device.type, (ranks.world_size,))
    # Timesteps must stay in fp32.
    precision = MixedPrecisionPolicy(placement.compute, placement.trained, cast_forward_inputs=False)
    # Rotary tables that the model keeps in fp32, whatever its weights' dtype.
    tables = {
        name: each
        for name, each in denoiser.named_buffers()
        if loaded_dtype(denoiser, torch.bfloat16, name) == torch.float32
    }
    for module in (*blocks_of(denoiser, block_lists), denoiser):
        nn.Module.to(module, placement.trained)  # diffusers' own `to` warns.
        for name, table in tables.items() if module is denoiser else ():
            denoiser.get_buffer(name).data = table
        unit = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        unit.set_gradient_divide_factor(1)  # Each loss already has its weight in the batch.
        unit.set_force_sum_reduction_for_comms(True)


class Shards(Distribution):
    """The optimizer is given plain tensors that share the shards' memory, so it need not support DTensor."""

    is_sharded = True

    def __init__(self, modules: Modules, ranks: Ranks) -> None:
        super().__init__(modules, ranks)
        self._denoiser = modules.denoiser
        self._sharded: dict[str, Any] = dict(self._denoiser.named_parameters())
        self.parameters = {name: nn.Parameter(weight.detach().to_local()) for name, weight in self._sharded.items()}

    def gradient(self, accumulate: Accumulate, share: Sequence[Microbatch]) -> Tensor:
        """The processes synchronize at every block, so none can continue after a `DoesNotFitError` in one."""
        (passes,) = self.ranks.all_max([len(share)])
        filler = replace(share[0].split(1)[0], weights=torch.zeros(1))
        loss = accumulate([*share, *[filler] * (passes - len(share))])
        for name, weight in self._sharded.items():
            self.parameters[name].grad = None if weight.grad is None else weight.grad.to_local()
            weight.grad = None
        distributed.all_reduce(loss)
        return loss

    def gradient_norm(self) -> Tensor:
        distributed.all_reduce(square := super().gradient_norm().float().square())
        return square.sqrt()

    def as_saved(self, name: str, state: Tensor) -> Tensor:
        if not state.ndim:
            return state
        whole = self._sharded[name]
        return DTensor.from_local(state, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride())

    def fetch(self, key: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            self.ranks.broadcast_command(RankCommand(share_tensor=key))
            try:
                tensor = tensor.full_tensor()
            except Exception as error:
                raise OutOfSyncError(f"{key} was not gathered: {error}") from error
        return super().fetch(key, tensor)

    def own_part(self, saved: Tensor) -> Tensor:
        if not saved.ndim:
            return saved
        rows = -(-len(saved) // self.ranks.world_size)  # As `torch.chunk` divides them; the last shards may be empty.
        return saved[self.ranks.rank * rows :][:rows]

    @contextmanager
    def main_rank_only(self) -> Iterator[None]:
        """Rank 0 requests each block as it reaches it, so a pass that fails midway leaves no process waiting."""
        requested, gathered = list[str](), list[str]()

        def request(name: str, *call: object) -> None:
            requested.append(name)
            self.ranks.broadcast_command(RankCommand(share_module=name))

        with ExitStack() as hooks:
            for name, module in self._denoiser.named_modules():
                if isinstance(module, FSDPModule) and isinstance(module, nn.Module):  # FSDP's hook runs between ours.
                    hooks.enter_context(module.register_forward_pre_hook(partial(request, name), prepend=True))
                    hooks.enter_context(module.register_forward_pre_hook(lambda *call: gathered.append("")))
            try:
                yield
            except Exception as error:
                if len(requested) > len(gathered):
                    raise OutOfSyncError(f"{requested[-1] or 'The denoiser'} was not gathered: {error}") from error
                raise
            finally:
                if gathered:
                    self._denoiser.reset_iter_state()


@torch.no_grad()
def share_module(module: Any) -> None:
    """Joins the all-gather of a module that rank 0 requested in `Shards.main_rank_only`."""
    module.unshard()
    module.reshard()
