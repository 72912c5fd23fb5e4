"""Makes a denoiser ready to train: the same steps for a run, the probe and the rehearsal."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.context import RunContext
from tunerd_trainer.models.quantization import PACKERS, Pack, quantize_onto
from tunerd_trainer.training.methods import METHODS
from tunerd_trainer.training.placement import HOST, Placement

Load = Callable[[torch.dtype, torch.device], Any]


def load_denoiser(context: RunContext) -> nn.Module:
    return set_up(partial(context.model.load, context.model.layout.family.denoiser), context.spec, context.placement)


def set_up(load: Load, spec: RunSpec, placement: Placement, pack: Pack | None = None) -> nn.Module:
    """`load` gives the frozen base. `pack` stands in for the spec's quantization."""
    method, pack = METHODS[spec.method], pack or PACKERS.get(spec.model.quantization)
    denoiser: nn.Module = load(method.base_dtype(placement), HOST if pack else placement.device)
    method.adapt(denoiser, spec, placement)  # First, so that PEFT meets only plain layers.
    if pack:
        quantize_onto(denoiser, pack, placement.device)
    return denoiser.train()
