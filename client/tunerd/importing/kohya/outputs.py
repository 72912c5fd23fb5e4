"""Translates what kohya's run saves, samples and logs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.kohya.given import Given
from tunerd.importing.kohya.optimizer import Length
from tunerd.importing.kohya.sources import CONFIG_SUFFIXES, Project, read_config
from tunerd.importing.outputs import put_hub_export, put_kept_checkpoints, put_trackers
from tunerd.importing.samples import put_samples, split_prompt
from tunerd.importing.training import put_precision
from tunerd.importing.translation import TRANSLATED, UNSUPPORTED, Settings, Translation
from tunerd.spec.parsing import read_text

PROMPT_OPTIONS = {"w": "width", "h": "height", "d": "seed", "s": "sample_steps", "l": "scale", "g": "guidance_scale"}
PROMPT_OPTIONS |= {"n": "negative_prompt"}
PROMPT_DEFAULTS = {"width": 512, "height": 512, "sample_steps": 30, "scale": 7.5}
FLUX_PROMPT_DEFAULTS = PROMPT_DEFAULTS | {"sample_steps": 20, "scale": 1, "guidance_scale": 3.5}
PROMPT_KEYS = {"seed": "seed", "sample_steps": "inference_steps"}


def translate_outputs(translation: Translation, flags: Settings, project: Project, family: str, length: Length) -> None:
    if _interval(flags, "save", "checkpoint.every", length):
        put_kept_checkpoints(flags, "save_last_n_epochs")
    if prompts := _prompts(flags, project):
        is_flux = family in ("flux", "chroma")
        samples = [
            each.settings(translation, {}, FLUX_PROMPT_DEFAULTS if is_flux else PROMPT_DEFAULTS) for each in prompts
        ]
        guidance = {"scale": "guidance", "negative_prompt": "negative_prompt"}
        keys = PROMPT_KEYS | ({"guidance_scale": "guidance"} if family == "flux" else guidance)
        put_samples(flags, samples, keys)
        for sample in samples:
            sample.close({}, {"Flux generates with its embedded guidance only": ("scale", "negative_prompt")})
    if not _interval(flags, "sample", "validation.every", length):
        _interval(flags, "validate", "validation.every", length)
    put_precision(flags, "save_precision", "export.dtype")
    if flags.text("huggingface_repo_id") and put_hub_export(flags, "huggingface_repo_id"):
        visibility = "huggingface_repo_visibility"
        flags.put("export.private", flags.text(visibility) != "public", visibility)
    if flags.text("log_with"):
        put_trackers(flags, "log_with", "log_tracker_name", "wandb_run_name")
    elif flags.text("logging_dir"):
        flags.put("tracking.trackers", ["tensorboard"], "logging_dir")


def _interval(flags: Settings, task: str, key: str, length: Length) -> bool:
    """Returns whether the task is periodic."""
    steps, epochs = f"{task}_every_n_steps", f"{task}_every_n_epochs"
    intervals = {steps: flags.number(steps), epochs: flags.number(epochs) * length.epoch}
    if given := [name for name, interval in intervals.items() if interval > 0]:
        shortest = min(given, key=intervals.__getitem__)
        flags.put(key, math.ceil(intervals[shortest]), shortest, how="in steps")
    return flags.number(epochs) > 0 or flags.number(steps) > 0


def _prompts(flags: Settings, project: Project) -> list[Given]:
    if file := project.places.find(flags, "sample_prompts"):
        flags.note(TRANSLATED, "validation.prompts", "sample_prompts")
    elif flags.text("sample_prompts"):
        flags.note(UNSUPPORTED, "there is no such file, so no image is generated", "sample_prompts")
    prompts = _read_prompts(file) if file else _lines(project.prompts)
    tables = (each if isinstance(each, Mapping) else _with_options(each) for each in prompts)
    return [Given.of(table, f"sample_prompts[{index}].") for index, table in enumerate(tables)]


def _read_prompts(file: Path) -> list[Any]:
    if file.suffix.lower() not in CONFIG_SUFFIXES:
        return _lines(read_text(file))
    match read_config(file):
        case {"prompt": {"subset": [*subsets], **shared}} if all(isinstance(each, Mapping) for each in subsets):
            return [shared | each for each in subsets]
        case [*prompts] if all(isinstance(each, str | Mapping) for each in prompts):
            return prompts
    raise RefusedError(f"{file} must be a JSON list of prompts, or TOML with a [[prompt.subset]] for each.")


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]


def _with_options(line: str) -> dict[str, str]:
    prompt, options = split_prompt(line)
    return {"prompt": prompt} | {PROMPT_OPTIONS.get(letter.lower(), letter): each for letter, each in options.items()}
