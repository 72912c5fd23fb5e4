"""Makes the modules ready to train, by the same steps for a run, the probe and the dry run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tunerd_proto.v1 import ModelSpec, RunSpec
from tunerd_trainer.engine.ranks import SINGLE_PROCESS, Ranks
from tunerd_trainer.engine.shards import shard
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods import method_of
from tunerd_trainer.models.methods.assistant import add_assistant, read_assistant
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.models.offloading import Offloader
from tunerd_trainer.models.quantization import PACKERS, Pack, quantize_onto

Load = Callable[[torch.dtype, torch.device], Any]


def load_modules(model: BaseModel, spec: RunSpec, placement: Placement, ranks: Ranks = SINGLE_PROCESS) -> Modules:
    family = model.layout.family
    if pack := packer_of(spec.model):
        return set_up(lambda dtype, _: model.load_mapped(family.denoiser, dtype), spec, placement, model, pack)
    if spec.sharding != "always" or ranks.world_size == 1:
        return set_up(partial(model.load, family.denoiser), spec, placement, model)
    stored = model.load(family.denoiser, model.stored_dtype(family.denoiser), HOST)
    modules = set_up(lambda dtype, device: stored, spec, placement, model)
    shard(modules.denoiser, family.blocks, placement, ranks)
    return modules


def packer_of(spec: ModelSpec) -> Pack | None:
    return Offloader() if spec.offload else PACKERS.get(spec.quantization)


def set_up(
    load: Load, spec: RunSpec, placement: Placement, model: BaseModel | None, pack: Pack | None = None
) -> Modules:
    """`load` gives the frozen denoiser. `pack` overrides the spec's quantization or offloading."""
    method, pack = method_of(spec), pack or packer_of(spec.model)
    denoiser = load(method.base_dtype(placement), HOST if pack else placement.device)
    modules = Modules({model.layout.family.denoiser if model else "transformer": denoiser})
    assistant = read_assistant(model, denoiser) if model and spec.model.assistant_lora else {}
    method.attach(modules, placement, model)  # Before packing, so that PEFT sees only plain layers.
    if pack:
        quantize_onto(modules, pack, placement.device)
    add_assistant(denoiser, assistant, placement.device, placement.compute)
    return modules.train()
