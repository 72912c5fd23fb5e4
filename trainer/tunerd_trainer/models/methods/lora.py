"""Trains a LoRA or a DoRA: a fresh one, or one that starts from the file `lora.init`."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import peft
import torch

from tunerd_proto.v1 import ExportSpec, RunSpec
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.tensor_files import tensor_names
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods.lora_export import (
    COMFYUI_FILE,
    LORA_FILE,
    peft_config,
    pipeline_loads_loras,
    plain_alpha,
    write_adapter,
)
from tunerd_trainer.models.methods.lora_files import Factors, read_lora
from tunerd_trainer.models.methods.lora_layer import ADAPTER, make_lean, row_norms
from tunerd_trainer.models.methods.method import CardText, Method, TrainedWeights
from tunerd_trainer.models.methods.targets import is_targeted, place_of, target_name, targeted_layers
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.problems import ProblemError, fixable


class Lora(Method):
    @torch.no_grad()
    def attach(self, modules: Modules, placement: Placement, model: BaseModel | None) -> None:
        """Starts out equivalent to the `lora.init` adapter, which may have a lower rank or fewer layers."""
        spec, denoiser, dtype = self.spec, modules.denoiser, placement.trained
        init = read_lora(model, denoiser, "lora.init") if model and spec.lora.init else {}
        _require_room_for(init, spec)
        places = {name: place_of(modules, name) for name in targeted_layers(modules, spec, model)}
        for network in modules.values():
            names = [name for owner, name in places.values() if owner is network]
            peft.inject_adapter_in_model(peft_config(spec, plain_alpha(spec.lora), names), network)
        make_lean(modules)
        layers: dict[str, Any] = {name: network.get_submodule(own) for name, (network, own) in places.items()}
        for index, (name, layer) in enumerate(layers.items()):
            down, up = layer.lora_A.to(dtype)[ADAPTER].weight, layer.lora_B.to(dtype)[ADAPTER].weight
            bound = 1 / math.sqrt(math.prod(down.shape[1:]))  # PEFT's distribution, the same on any device.
            values = generator(spec.seed, Purpose.ADAPTER, 2 * index).uniform(-bound, bound, down.shape)
            down.copy_(torch.from_numpy(values).float())
            if given := init.get(name):
                down[: len(given.down)].copy_(given.down)
                up[:, : len(given.down)].copy_(given.up / layer.scaling[ADAPTER])
            if layer.lora_magnitude_vector:
                magnitude = layer.lora_magnitude_vector.to(dtype)[ADAPTER].weight
                start = given.magnitude if given and given.magnitude is not None else row_norms(layer)
                magnitude.copy_(start.view_as(magnitude))

    def export(self, weights: TrainedWeights, model: BaseModel, folder: Path, reporter: Reporter) -> None:
        trained = {name.replace(f".{ADAPTER}.", "."): weights.read(name) for name in tensor_names(weights.file)}
        write_adapter(trained, weights.cast, self.spec, model.layout, weights.step, weights.options.format, folder)

    def card_text(self, family: FamilyFacts, options: ExportSpec, files: Collection[str]) -> CardText:
        is_dora, advice = self.spec.method == "dora", ""
        if family.web_uis and options.format != "diffusers":
            others = ", Forge or AUTOMATIC1111" if family.web_uis.in_automatic1111 and not is_dora else ""
            place = f"in the LoRA folder of ComfyUI{others}"
            advice = f"Put `{LORA_FILE}` {place}{'.' if options.format == 'kohya' else ', or use diffusers:'}"
            if COMFYUI_FILE in files:
                advice = f"Put `{COMFYUI_FILE}` {place}. `{LORA_FILE}` is for diffusers alone:"
        loading = [f'pipeline.load_lora_weights(folder, weight_name="{LORA_FILE}")']
        if not pipeline_loads_loras(family):
            line = f"peft.PeftModel.from_pretrained(pipeline.{family.denoiser}, folder)"
            loading = ["# This pipeline has no load_lora_weights.", line]
        return CardText("A DoRA for" if is_dora else "A LoRA for", advice, loading=loading)


def _require_room_for(init: Mapping[str, Factors], spec: RunSpec) -> None:
    rank = max((len(factors.down) for factors in init.values()), default=0)
    untargeted = [name for name in init if not is_targeted(name, spec.lora.targets)]
    targets = ",".join(dict.fromkeys([*spec.lora.targets, *map(target_name, untargeted)]))
    is_dora = any(each.magnitude is not None for each in init.values())
    needs = [
        (rank > spec.lora.rank, f"has rank {rank}", f"lora.rank={rank}"),
        (bool(untargeted), f"adapts {len(untargeted)} layers outside lora.targets", f"lora.targets=[{targets}]"),
        (is_dora and spec.method != "dora", "is a DoRA", "method=dora"),
    ]
    if unmet := {need: override for is_unmet, need, override in needs if is_unmet}:
        reason = f"{spec.lora.init} does not fit the spec's LoRA settings: it {' and '.join(unmet)}."
        raise ProblemError([fixable("LORA_MISMATCH", "lora.init", reason, list(unmet.values()))])
