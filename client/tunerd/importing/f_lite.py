"""Translates the flags of F Lite's trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.outputs import put_kept_checkpoints, put_trackers
from tunerd.importing.training import put_gradient_checkpointing, put_precision, put_schedule
from tunerd.importing.translation import (
    LORA_SCALE_NOTE,
    NOT_NEEDED,
    TRANSLATED,
    UNSUPPORTED,
    Settings,
    Translation,
    parse_flags,
)

DEFAULTS = {
    "image_column": "image_path",
    "caption_column": "caption",
    "train_batch_size": 1,
    "num_epochs": 1,
    "learning_rate": 1e-4,
    "lr_scheduler": "linear",
    "mixed_precision": "no",
    "lora_rank": 64,
    "lora_alpha": 64,
    "checkpointing_steps": 500,
    "checkpoints_total_limit": 0,
    "sample_every": 500,
    "resolution": 0,
    "report_to": "tensorboard",
    "project_name": "dit-finetune",
}
NOT_NEEDED_REASONS = {
    "read from the model's config": ("model_(width|depth|head_dim)", "rope_base"),
    "tunerd manages its own cache": ("use_precomputed_data", "precomputed_data_dir"),
    "give `tunerd train` an --output": ("output_dir", "logging_dir"),
    "the held-out loss is measured at each validation": ("eval_(batch_size|every)",),
    "no effect with these settings": (
        *("lora_.*", "train_only_lora", "num_epochs", "project_name", "run_name"),
        *("base_image_dir", "(image|caption)_column"),
    ),
}
UNSUPPORTED_REASONS = {
    "give its weights, as .safetensors, in model.path or lora.init": ("resume_from_checkpoint",),
    "raise batch_size; every sample has noise of its own": ("batch_multiplicity",),
}


def import_f_lite(words: Sequence[str]) -> Translation:
    """Relative paths start at the working directory."""
    given, others = parse_flags(words)
    if others or not given.get("pretrained_model_path") or not given.get("train_data_path"):
        wrong = f"{others[0]!r} is not a flag" if others else "--pretrained_model_path and --train_data_path are needed"
        raise RefusedError(f"{wrong}. Give the flags alone, as in: tunerd import f-lite -- --train_data_path ...")
    translation = Translation()
    flags = Settings(translation, translation.values, given, DEFAULTS, {name: f"--{name}" for name in given})
    flags.copy({"pretrained_model_path": "model.path"})
    _method(flags)
    _optimizer(flags)
    _outputs(flags)
    flags.put("datasets", [_dataset(flags, "train_data_path", flip=flags.flag("random_flip"))], "train_data_path")
    if flags.text("val_data_path"):
        flags.put("validation.datasets", [_dataset(flags, "val_data_path", flip=False)], "val_data_path")
    flags.note(TRANSLATED, "datasets", "resolution", "use_resolution_buckets", "center_crop", "random_flip")
    if not flags.number("resolution"):
        why = "images are scaled to about 1024 x 1024, not left as they are"
        flags.note(UNSUPPORTED, why, "resolution", with_defaults=True)
    if flags.text("train_data_path").endswith(".csv"):
        flags.note(TRANSLATED, "datasets", "base_image_dir", "image_column", "caption_column")
    if flags.number("batch_multiplicity") == 1:
        flags.note(NOT_NEEDED, "this is the default", "batch_multiplicity")
    if flags.text("resume_from_checkpoint") == "latest":
        flags.note(NOT_NEEDED, "a run resumes by itself", "resume_from_checkpoint")
    flags.close(NOT_NEEDED_REASONS, UNSUPPORTED_REASONS)
    return translation


def _method(flags: Settings) -> None:
    flags.put("method", "lora" if flags.flag("use_lora") else "full", "use_lora")
    if not flags.flag("use_lora"):
        return
    flags.copy({f"lora_{name}": f"lora.{name}" for name in ("rank", "alpha", "dropout")}, numbers=True)
    if targets := flags.text("lora_target_modules"):
        flags.put("lora.targets", [each.strip() for each in targets.split(",")], "lora_target_modules")
    if flags.flag("train_only_lora"):
        flags.note(TRANSLATED, "method", "train_only_lora")
    else:
        why = "without --train_only_lora F Lite also trains the base model, which stays frozen here"
        flags.note(UNSUPPORTED, why, "use_lora")
    if flags.text("lora_checkpoint").endswith(".safetensors"):
        flags.copy({"lora_checkpoint": "lora.init"})
        if flags.number("lora_alpha") != flags.number("lora_rank"):
            flags.note(UNSUPPORTED, LORA_SCALE_NOTE, "lora_checkpoint")
    else:
        flags.note(UNSUPPORTED, "a pickle is never loaded; save it as .safetensors, for lora.init", "lora_checkpoint")


def _optimizer(flags: Settings) -> None:
    flags.copy({"max_steps": "steps"} if flags.number("max_steps") else {"num_epochs": "epochs"}, numbers=True)
    size = flags.number("train_batch_size") * (flags.number("gradient_accumulation_steps") or 1)
    how = "their product, for one process"
    flags.put("batch_size", size, "train_batch_size", "gradient_accumulation_steps", how=how)
    flags.put("caption_dropout", 0.01)  # This and the betas are hard-coded in F Lite.
    flags.put("optimizer.betas", [0.9, 0.95])
    flags.put("optimizer.name", "adamw8bit-bnb" if flags.flag("use_8bit_adam") else "adamw", "use_8bit_adam")
    same = {name: f"optimizer.{name}" for name in ("learning_rate", "weight_decay", "max_grad_norm")}
    flags.copy(same | {"num_warmup_steps": "optimizer.warmup_steps", "seed": "seed"}, numbers=True)
    schedules = {name: name for name in ("linear", "cosine", "constant")}
    put_schedule(flags, "lr_scheduler", schedules)
    put_precision(flags, "mixed_precision")
    put_gradient_checkpointing(flags)


def _outputs(flags: Settings) -> None:
    flags.copy({"checkpointing_steps": "checkpoint.every", "sample_every": "validation.every"}, numbers=True)
    put_kept_checkpoints(flags, "checkpoints_total_limit")
    flags.put("validation.resolution", 1024)  # This and the steps are hard-coded in F Lite.
    flags.put("validation.inference_steps", 50)
    if Path(flags.text("sample_prompts_file")).is_file():
        flags.copy({"sample_prompts_file": "validation.prompt_library"})
    else:
        flags.note(UNSUPPORTED, "there is no such file, so no image is generated", "sample_prompts_file")
    put_trackers(flags, "report_to", "project_name", "run_name")


def _dataset(flags: Settings, name: str, *, flip: bool) -> dict[str, Any]:
    dataset: dict[str, Any] = {"path": flags.text(name), "flip": flip or None}
    if dataset["path"].endswith(".csv"):
        dataset |= {column: flags.text(column) for column in ("image_column", "caption_column")}
        dataset["image_folder"] = flags.text("base_image_dir") or "."
    else:
        dataset |= {"captions": "filename", "folder_repeats": False}
    if resolution := flags.number("resolution"):
        keeps_shape = flags.flag("use_resolution_buckets") and not flags.flag("center_crop")
        dataset |= {"resolution": resolution} | ({"sizing": "shorter-edge"} if keeps_shape else {"crop": "square"})
    return dataset
