"""Makes a denoiser ready to train: the same steps for a run, the probe and the rehearsal."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from tunerd_proto.v1.spec_pb2 import ModelSpec, RunSpec
from tunerd_trainer.methods.kinds import METHODS
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.offloading import Offloader
from tunerd_trainer.models.quantization import PACKERS, Pack, quantize_onto
from tunerd_trainer.parallel.shards import shard
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.training.placement import HOST, Placement

Load = Callable[[torch.dtype, torch.device], Any]


def load_denoiser(context: RunContext) -> nn.Module:
    model, part = context.model, context.model.layout.family.denoiser
    if pack := packer_of(context.spec.model):
        return set_up(lambda dtype, _: model.load_mapped(part, dtype), context.spec, context.placement, model, pack)
    if context.spec.sharding != "always" or context.ranks.count == 1:
        return set_up(partial(model.load, part), context.spec, context.placement, model)
    denoiser: nn.Module = model.load(part, model.stored_dtype(part), HOST)
    METHODS[context.spec.method].adapt(denoiser, context.spec, context.placement, model)
    shard(denoiser, context.placement, context.ranks)
    return denoiser.train()


def packer_of(spec: ModelSpec) -> Pack | None:
    return Offloader() if spec.offload else PACKERS.get(spec.quantization)


def set_up(
    load: Load, spec: RunSpec, placement: Placement, model: BaseModel | None, pack: Pack | None = None
) -> nn.Module:
    """`load` gives the frozen base. `pack` stands in for the spec's quantization or offloading."""
    method, pack = METHODS[spec.method], pack or packer_of(spec.model)
    denoiser: nn.Module = load(method.base_dtype(placement), HOST if pack else placement.device)
    method.adapt(denoiser, spec, placement, model)  # First, so that PEFT meets only plain layers.
    if pack:
        quantize_onto(denoiser, pack, placement.device)
    return denoiser.train()
