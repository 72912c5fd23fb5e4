"""Turns a checkpoint into an adapter, a ControlNet or a whole pipeline."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunerd_proto.v1.run_pb2 import Export
from tunerd_proto.v1.spec_pb2 import ExportSpec
from tunerd_trainer.checkpoints.format import WEIGHTS, verified_result
from tunerd_trainer.checkpoints.state import Read
from tunerd_trainer.checkpoints.tensor_file import is_finite, tensor_names, write_tensors
from tunerd_trainer.choices import ADAPTERS, PIPELINE_METHODS
from tunerd_trainer.exports.adapters import write_adapter
from tunerd_trainer.exports.card import CARD, model_card
from tunerd_trainer.exports.options import folder_of
from tunerd_trainer.files import remove_partials, write_folder
from tunerd_trainer.methods.kinds import new_controlnet
from tunerd_trainer.models.layout import INDEX, without_variant
from tunerd_trainer.models.pinning import require_unchanged
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.run.journal import spec_at
from tunerd_trainer.training.placement import HOST

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MODEL_FILE = "diffusion_pytorch_model.safetensors"


@dataclass(frozen=True)
class _Result:
    file: Path
    read: Read
    options: ExportSpec
    dtype: torch.dtype

    def cast(self, name: str, tensor: Tensor) -> Tensor:
        cast = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        if not is_finite(tensor):
            raise refusal("NOT_FINITE", f"The weights of {name} are not finite.", "Export an earlier step.")
        if not is_finite(cast):
            reason = f"{name} is too large for {self.options.dtype}."
            raise refusal("NOT_FINITE", reason, "Export it as fp32.", field="export.dtype")
        return cast.contiguous()


def export(context: RunContext, step: int, options: ExportSpec) -> Export:
    """`options` are resolved."""
    folder, method = context.folder, context.spec.method
    checkpoint, target = folder.checkpoint(step), folder_of(folder, step, context.spec, options)
    context.reporter.progress("export", 0, 1)
    dtype = DTYPES.get(options.dtype, context.placement.trained)
    result = _Result(checkpoint / WEIGHTS, verified_result(checkpoint, ema=options.ema), options, dtype)
    # An adapter needs only the base's configs, so it can be exported when the weights are gone.
    read = [name for name in context.recipe.model.files if method in PIPELINE_METHODS or name.endswith("config.json")]
    require_base = partial(require_unchanged, context.recipe, read, context.cache.folder, context.reporter)
    require_base()
    remove_partials(target.parent)
    with write_folder(target) as draft:
        if method in ADAPTERS:
            trained = {name.replace(".default.", "."): result.read(name) for name in tensor_names(result.file)}
            spec = spec_at(context.recipe, step - 1)
            write_adapter(trained, result.cast, spec, context.model.layout, step, options.format, draft)
        else:
            (_controlnet if method == "controlnet" else _pipeline)(context, result, draft)
        for config in (*draft.rglob("config.json"), *draft.glob(INDEX), *draft.glob("*/*_config.json")):
            _drop_paths(config)
        card = model_card(context, step, options, [path.name for path in draft.iterdir()])
        (draft / CARD).write_text(card, encoding="utf-8")
        require_base()  # Copying a pipeline takes minutes.
    artifacts = [folder.artifact(path) for path in sorted(target.rglob("*")) if path.is_file()]
    context.reporter.progress("export", 1, 1)
    return Export(step=step, folder=target.relative_to(folder.root).as_posix(), artifacts=artifacts)


def _controlnet(context: RunContext, result: _Result, target: Path) -> None:
    with torch.device("meta"):
        controlnet = new_controlnet(context.model.skeleton(context.model.layout.family.denoiser), context.model)
    controlnet.save_config(target)
    _write_model(controlnet, lambda name: result.read(f"controlnet.{name}"), result, target)


def _pipeline(context: RunContext, result: _Result, target: Path) -> None:
    model, layout = context.model, context.model.layout
    family, index = layout.family, dict(layout.index)
    for part in context.reporter.track("copy parts", [part for part in family.parts if part != family.denoiser]):
        if part == "scheduler":
            scheduler = model.scheduler(context.spec.objective)
            scheduler.save_pretrained(target / part)
            index[part] = ["diffusers", type(scheduler).__name__]
        elif model.is_in_single_file(part):
            model.load(part, model.stored_dtype(part), HOST).save_pretrained(target / part)
        else:
            for name in layout.files_of(part):  # A shard keeps its name, because its index lists it.
                _copy(model.path(name), target / (name if "-of-" in name else without_variant(name)))
    _denoiser(context, result, target / family.denoiser)
    index |= {name: [None, None] for name in index if isinstance(index[name], list) and name not in family.parts}
    (target / INDEX).write_text(json.dumps(index, indent=2))


def _denoiser(context: RunContext, result: _Result, target: Path) -> None:
    model, part = context.model, context.model.layout.family.denoiser
    _copy(model.path(model.layout.config_name(part)), target / "config.json")
    trained, derived = set(tensor_names(result.file)), model.family.derived_weights()
    is_whole = context.spec.method == "full"
    if is_whole and not derived and not result.options.ema and result.dtype == context.placement.trained:
        _copy(result.file, target / MODEL_FILE)  # Not a link, or damage to the export would be the checkpoint's too.
        return
    base = {} if is_whole else model.load(part, model.stored_dtype(part), HOST).state_dict()
    read: Read = lambda name: result.read(name) if name in trained else base[name]  # noqa: E731
    _write_model(model.skeleton(part), read, result, target, derived)


def _write_model(skeleton: Any, read: Read, result: _Result, target: Path, more: Mapping[str, Tensor] = {}) -> None:
    """A tensor at a time, so that the host never holds the whole of it."""
    shapes = torch.nn.Module.to(skeleton, result.dtype).state_dict() | dict(more)
    write_tensors(
        target / MODEL_FILE, shapes, lambda name, tensor: tensor if name in more else result.cast(name, read(name))
    )


def _drop_paths(config: Path) -> None:
    """diffusers and transformers note in a config the folder that its model was loaded from."""
    if "_name_or_path" in (settings := json.loads(config.read_bytes())):
        del settings["_name_or_path"]
        config.write_text(json.dumps(settings, indent=2))


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, target)
