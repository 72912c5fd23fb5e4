"""Translates OneTrainer's saved configs and presets. A setting that is not given takes OneTrainer's default."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.onetrainer import tables
from tunerd.importing.onetrainer.concepts import translate_concepts, translate_samples
from tunerd.importing.onetrainer.model import translate_model
from tunerd.importing.onetrainer.training import translate_objective, translate_optimizer
from tunerd.importing.places import Places
from tunerd.importing.training import put_precision
from tunerd.importing.translation import UNSUPPORTED, Settings, Translation
from tunerd.importing.trees import leaves
from tunerd.spec.parsing import read_file


def import_onetrainer(path: Path) -> Translation:
    if not isinstance(saved := read_file(path), Mapping) or not {"model_type", "base_model_name"} & set(saved):
        raise RefusedError(f"{path} is not a OneTrainer config, since it has no model_type. Give the saved config.")
    translation, places = Translation(), Places(path.absolute().parent)
    given, labels = _with_current_names(leaves(saved, whole=tables.LISTS))
    if given.get("clip_grad_norm", 1) is None:  # An empty field turns clipping off.
        given["clip_grad_norm"] = 0
    config = Settings(translation, translation.values, given, tables.DEFAULTS, labels)
    model = translate_model(config, places)
    samples = translate_concepts(translation, config, places)
    processes = max(1, len(config.text("device_indexes").split(","))) if config.flag("multi_gpu") else 1
    size = max(1, config.number("batch_size") * config.number("gradient_accumulation_steps") * processes)
    how = "the product of the batch, the accumulation steps and the GPUs"
    config.put("batch_size", size, "batch_size", "gradient_accumulation_steps", how=how)
    if processes > 1:
        config.put("processes", processes, "multi_gpu", "device_indexes")
    epoch = math.ceil(samples / size)  # In steps. 0 if the images could not be counted.
    if epoch and any(dataset.get("prior_preservation") for dataset in translation.values["datasets"]):
        config.put("steps", config.number("epochs") * epoch, "epochs", how="since an epoch here has more class images")
    else:
        config.copy({"epochs": "epochs"}, numbers=True)
    translate_optimizer(config, model, steps=round(config.number("epochs") * epoch))
    translate_objective(config, model)
    if translate_samples(translation, config, places, model):
        _interval(config, "sample_after", "validation.every", epoch)
    _outputs(config, epoch)
    config.close(tables.NOT_NEEDED_REASONS, tables.UNSUPPORTED_REASONS)
    return translation


def _with_current_names(saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values by the names that OneTrainer has for them today, and the names that they were saved under."""
    renamed = dict(tables.OLD_NAMES)
    if not any(name.startswith("transformer.") for name in saved):
        renamed |= {name: name.replace("prior", "transformer", 1) for name in saved if name.startswith("prior.")}
    labels = {renamed[name] if name in renamed and renamed[name] not in saved else name: name for name in saved}
    return {name: saved[label] for name, label in labels.items()}, labels


def _outputs(config: Settings, epoch: int) -> None:
    _interval(
        config, "backup_after" if config.text("save_every_unit") == "NEVER" else "save_every", "checkpoint.every", epoch
    )
    if config.flag("rolling_backup"):
        config.put("checkpoint.keep", config.number("rolling_backup_count"), "rolling_backup", "rolling_backup_count")
    put_precision(config, "output_dtype", "export.dtype")
    config.put("tracking.trackers", ["tensorboard"] if config.flag("tensorboard") else [], "tensorboard")
    if config.text("ema") != "OFF":
        decay = config.number("ema_decay") ** (1 / max(1, config.number("ema_update_step_interval")))
        config.put("ema.decay", decay, "ema", "ema_decay", "ema_update_step_interval", how="as a decay for each step")


def _interval(config: Settings, name: str, key: str, epoch: int) -> None:
    unit = f"{name}_unit"
    if steps := round(config.number(name) * {"STEP": 1, "EPOCH": epoch}.get(config.text(unit), 0)):
        config.put(key, steps, name, unit, how="in steps")
    elif config.text(unit) != "NEVER":
        config.note(UNSUPPORTED, f"tunerd counts in steps; {key} is 250 unless you set it", name, unit)
