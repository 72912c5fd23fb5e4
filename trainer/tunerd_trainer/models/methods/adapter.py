"""What LoRA, DoRA and LoKr share: their layers, the file that they start from, their export and their card."""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tunerd_proto.v1 import ExportSpec, RunSpec
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.tensor_files import tensor_names
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.lora_contents import method_for
from tunerd_trainer.models.methods.adapter_card import adapter_card
from tunerd_trainer.models.methods.lora_export import adapter_files, write_adapter
from tunerd_trainer.models.methods.lora_files import LoraFile, read_lora
from tunerd_trainer.models.methods.lora_layer import ADAPTER
from tunerd_trainer.models.methods.method import CardText, Method, TrainedWeights
from tunerd_trainer.models.methods.targets import is_targeted, is_text_layer, layers_of, target_name, targeted_layers
from tunerd_trainer.models.modules import Modules, of_denoiser
from tunerd_trainer.problems import ProblemError, fixable

TITLES = {"lora": "LoRA", "dora": "DoRA", "lokr": "LoKr"}


class Adapter(Method):
    @torch.no_grad()
    def attach(self, modules: Modules, placement: Placement, model: BaseModel | None) -> None:
        """Starts out equivalent to the `lora.init` adapter, which may have a lower rank or fewer layers."""
        init = read_lora(model, layers_of(modules), "lora.init") if model and self.spec.lora.init else LoraFile()
        targeted = targeted_layers(modules, self.spec, model)
        if init.stored:
            _require_room_for(init, self.spec)
        # A file may also adapt a text encoder's projection, which no setting names.
        self.adapt(modules, list(dict.fromkeys([*targeted, *init.weights])), init, placement.trained)

    @abstractmethod
    def adapt(self, modules: Modules, names: Sequence[str], init: LoraFile, dtype: torch.dtype) -> None: ...

    def randomize(self, weight: Tensor, index: int) -> None:
        """PEFT's and LyCORIS's distribution, with the same values on any device."""
        bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
        values = generator(self.spec.seed, Purpose.ADAPTER, index).uniform(-bound, bound, weight.shape)
        weight.copy_(torch.from_numpy(values).float())

    def export(self, weights: TrainedWeights, model: BaseModel, folder: Path, reporter: Reporter) -> None:
        trained = {name.replace(f".{ADAPTER}.", "."): weights.read(name) for name in tensor_names(weights.file)}
        for index, files in enumerate(adapter_files(model.layout)):
            own, format = of_denoiser(trained, index), weights.options.format
            write_adapter(own, weights.cast, self.spec, model.layout, weights.step, format, folder, files)

    def card_text(self, layout: Layout, options: ExportSpec, files: Collection[str]) -> CardText:
        return adapter_card(f"A {TITLES[self.spec.method]} for", self.spec, layout, options.format, files)


def _require_room_for(init: LoraFile, spec: RunSpec) -> None:
    lora, method, rank = spec.lora, method_for(init.stored), max(each.rank for each in init.stored)
    untargeted = [name for name in init.weights if not is_text_layer(name) and not is_targeted(name, lora.targets)]
    targets = ",".join(dict.fromkeys([*lora.targets, *map(target_name, untargeted)]))
    factor = max(max(each.small.shape) for each in init.weights.values()) if method == "lokr" else 0
    needs = [
        (rank > lora.rank, f"needs rank {rank}", f"lora.rank={rank}"),
        (bool(untargeted), f"adapts {len(untargeted)} layers outside lora.targets", f"lora.targets=[{targets}]"),
        (
            spec.method != method and (method, spec.method) != ("lora", "dora"),
            f"is a {TITLES[method]}",
            f"method={method}",
        ),
        (0 < lora.factor < factor, f"has small factors with a side of {factor}", f"lora.factor={factor}"),
    ]
    if unmet := {need: override for is_unmet, need, override in needs if is_unmet}:
        reason = f"{lora.init} does not fit the spec's LoRA settings: it {' and '.join(unmet)}."
        raise ProblemError([fixable("LORA_MISMATCH", "lora.init", reason, list(unmet.values()))])
