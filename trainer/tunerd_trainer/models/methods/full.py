"""The methods that train the denoiser's own weights, all of them or only the biases, and export a whole pipeline."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from tunerd_proto.v1 import ExportSpec, RunSpec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.tensor_files import tensor_names
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.layout import INDEX, Layout, names_a_part, without_variant
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods.method import MODEL_FILE, CardText, Method, TrainedWeights
from tunerd_trainer.models.modules import Modules, of_denoiser
from tunerd_trainer.problems import ProblemError, fixable


class Full(Method):
    def base_dtype(self, placement: Placement) -> torch.dtype:
        return placement.trained

    def attach(self, modules: Modules, placement: Placement, model: BaseModel | None) -> None:
        modules.requires_grad_(True)

    def weights(self, modules: Modules) -> dict[str, Tensor]:
        return {modules.checkpoint_name(name): each for name, each in modules.state_dict().items()}

    def export(self, weights: TrainedWeights, model: BaseModel, folder: Path, reporter: Reporter) -> None:
        denoisers, derived = model.layout.denoisers, model.family.derived_weights()
        _write_frozen_parts(model, self.spec, folder, reporter)
        is_as_saved = not (derived or weights.options.ema) and weights.dtype == Placement.of(self.spec, "cpu").trained
        if is_as_saved and len(denoisers) == 1:
            # A copy, since with a link, damage to the export would damage the checkpoint too.
            _copy(weights.file, folder / denoisers[0] / MODEL_FILE)
            return
        for index, part in enumerate(denoisers):
            weights.write_model(model.skeleton(part), weights.reader_for(index), folder / part, derived)

    def card_text(self, layout: Layout, options: ExportSpec, files: Collection[str]) -> CardText:
        return CardText("A fine-tune of")


class BitFit(Method):
    def attach(self, modules: Modules, placement: Placement, model: BaseModel | None) -> None:
        for layer in modules.modules():
            if isinstance(bias := getattr(layer, "bias", None), nn.Parameter):
                if not isinstance(
                    layer, nn.Linear | nn.Conv2d | nn.Conv3d
                ):  # A norm's two parameters must have one dtype.
                    layer.to(placement.trained)
                layer.bias = nn.Parameter(bias.detach().to(placement.trained))
        if not modules.trained_parameters():
            reason = "The method bitfit trains only biases, and this denoiser has none."
            raise ProblemError([fixable("FAMILY_UNSUPPORTED", "method", reason, ["method=lora"])])

    def export(self, weights: TrainedWeights, model: BaseModel, folder: Path, reporter: Reporter) -> None:
        _write_frozen_parts(model, self.spec, folder, reporter)
        biases = {name: weights.read(name) for name in tensor_names(weights.file)}
        for index, part in enumerate(model.layout.denoisers):
            tensors = model.load(part, model.stored_dtype(part), HOST).state_dict() | of_denoiser(biases, index)
            weights.write_model(
                model.skeleton(part), tensors.__getitem__, folder / part, model.family.derived_weights()
            )

    def card_text(self, layout: Layout, options: ExportSpec, files: Collection[str]) -> CardText:
        return CardText("A BitFit fine-tune of")


def _write_frozen_parts(model: BaseModel, spec: RunSpec, target: Path, reporter: Reporter) -> None:
    """Writes all of a pipeline but the weights of the denoisers that were trained."""
    layout, family, index = model.layout, model.layout.family, dict(model.layout.index)
    for part in reporter.track("copy parts", [part for part in family.parts if part not in layout.denoisers]):
        if part == "scheduler":
            scheduler = model.scheduler(spec.objective)
            scheduler.save_pretrained(target / part)
            index[part] = ["diffusers", type(scheduler).__name__]
        elif layout.is_in_single_file(part):
            model.load(part, model.stored_dtype(part), HOST).save_pretrained(target / part)
        else:
            for name in layout.files_of(part):  # A shard keeps its name, because its index lists it.
                _copy(model.path(name), target / (name if "-of-" in name else without_variant(name)))
    for part in layout.denoisers:
        _copy(model.path(layout.config_name(part)), target / part / "config.json")
    index |= {name: [None, None] for name in index if names_a_part(index[name]) and name not in family.parts}
    (target / INDEX).write_text(json.dumps(index, indent=2))


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, target)
