"""Makes the modules ready to train, by the same steps for a run, the probe and the dry run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tunerd_proto.v1 import ModelSpec, RunSpec
from tunerd_trainer.core.choices import offloaded_blocks
from tunerd_trainer.core.text_settings import trains_text_encoders
from tunerd_trainer.engine.ranks import SINGLE_PROCESS, Ranks
from tunerd_trainer.engine.shards import shard
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods import method_of
from tunerd_trainer.models.methods.assistant import add_assistant, read_assistant
from tunerd_trainer.models.modules import Modules, blocks_of
from tunerd_trainer.models.offloading import Offloader
from tunerd_trainer.models.quantization import Pack, pack_onto, quantizable_layers
from tunerd_trainer.models.weight_formats import PACKERS, unquantized

Load = Callable[[str, torch.dtype, torch.device], Any]  # From the name of the pipeline's part.


def load_modules(model: BaseModel, spec: RunSpec, placement: Placement, ranks: Ranks = SINGLE_PROCESS) -> Modules:
    family = model.layout.family
    if _packs_layers(spec.model):
        return set_up(lambda part, dtype, _: model.load_mapped(part, dtype), spec, placement, model)
    if spec.sharding != "always" or ranks.world_size == 1:
        return set_up(model.load, spec, placement, model)
    stored = model.load(family.denoiser, model.stored_dtype(family.denoiser), HOST)
    modules = set_up(lambda part, dtype, device: stored, spec, placement, model)
    shard(modules.denoiser, family.blocks, placement, ranks)
    return modules


def set_up(
    load: Load, spec: RunSpec, placement: Placement, model: BaseModel | None, pack: Pack | None = None
) -> Modules:
    """`load` gives a frozen denoiser. `pack` takes the place of the spec's quantization."""
    method, packs_layers = method_of(spec), _packs_layers(spec.model)
    where = (method.base_dtype(placement), HOST if packs_layers else placement.device)
    modules = Modules({part: load(part, *where) for part in (model.layout.denoisers if model else ["transformer"])})
    denoiser = modules.denoiser
    if model and trains_text_encoders(spec):
        for part in model.layout.family.clip_encoders:
            modules[part] = model.load(part, placement.compute, placement.device)
    assistant = read_assistant(model, denoiser) if model and spec.model.assistant_lora else {}
    method.attach(modules, placement, model)  # Before packing, so that PEFT sees only plain layers.
    if spec.model.offload:
        lists = model.layout.family.transformer_blocks if model else ["transformer_blocks"]
        blocks = blocks_of(Modules(modules.denoisers), lists)
        modules.offloader = Offloader(blocks, offloaded_blocks(spec.model), placement.device)
    if packs_layers:
        _pack_onto(modules, pack or PACKERS.get(spec.model.quantization, unquantized), placement.device)
    add_assistant(denoiser, assistant, placement.device, placement.compute)
    return modules.train()


def _packs_layers(spec: ModelSpec) -> bool:
    return spec.quantization in PACKERS or spec.offload


def _pack_onto(modules: Modules, pack: Pack, device: torch.device) -> None:
    packs = dict.fromkeys(quantizable_layers(Modules(modules.image_models)), pack)
    if offloader := modules.offloader:
        offloaded = {layer for block in offloader.offloaded for layer in block.modules()}
        packs |= {name: partial(offloader.pack, pack) for name in packs if modules.get_submodule(name) in offloaded}
    pack_onto(modules, packs, device)
    if offloader:
        offloader.start()
