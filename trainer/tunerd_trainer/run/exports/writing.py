"""Writes an export's folder: the method's files, and the model card."""

import json
from pathlib import Path

import torch

from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import ExportSpec
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.core.files import remove_partials, write_folder
from tunerd_trainer.core.journal import spec_at
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.layout import INDEX
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods import method_of
from tunerd_trainer.models.methods.method import TrainedWeights
from tunerd_trainer.models.pinning import require_unchanged
from tunerd_trainer.run.checkpoints.format import WEIGHTS, verified_result
from tunerd_trainer.run.exports.card import CARD, model_card
from tunerd_trainer.run.folder import RunFolder, export_folder

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def write_export(
    recipe: Recipe, folder: RunFolder, step: int, options: ExportSpec, cache: Path, reporter: Reporter
) -> Path:
    """Returns the export's folder. `options` has its defaults filled in."""
    spec, model, checkpoint = spec_at(recipe, step - 1), BaseModel(recipe), folder.kept(step)
    dtype = TORCH_DTYPES.get(options.dtype, Placement.of(spec, "cpu").trained)
    weights = TrainedWeights(step, checkpoint / WEIGHTS, verified_result(checkpoint, ema=options.ema), options, dtype)
    # An adapter needs only the base's configs, so it can be exported when the weights are gone.
    read = [name for name in recipe.model.files if spec.method in PIPELINE_METHODS or name.endswith("config.json")]
    require_unchanged(recipe, read, cache, reporter)
    target = export_folder(folder, step, spec, options)
    remove_partials(target.parent)
    with write_folder(target) as draft:
        method_of(spec).export(weights, model, draft, reporter)
        for config in (*draft.rglob("config.json"), *draft.glob(INDEX), *draft.glob("*/*_config.json")):
            _drop_paths(config)
        card = model_card(recipe, step, options, [path.name for path in draft.iterdir()])
        (draft / CARD).write_text(card, encoding="utf-8")
        require_unchanged(recipe, read, cache, reporter)  # Again, since copying a pipeline takes minutes.
    return target


def _drop_paths(config: Path) -> None:
    """diffusers and transformers record the local path of the loaded model in its config. Removes that."""
    if "_name_or_path" in (settings := json.loads(config.read_bytes())):
        del settings["_name_or_path"]
        config.write_text(json.dumps(settings, indent=2))
