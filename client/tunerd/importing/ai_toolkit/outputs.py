"""Translates ai-toolkit's `sample`, `save` and `logging` sections."""

import re

from tunerd.importing.ai_toolkit.architectures import Architecture
from tunerd.importing.ai_toolkit.job_file import Job
from tunerd.importing.ai_toolkit.training import put_steps
from tunerd.importing.outputs import put_hub_export, put_kept_checkpoints
from tunerd.importing.samples import split_prompt
from tunerd.importing.training import put_precision
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings
from tunerd.importing.trees import as_list

REFERENCES = ("ctrl_img", "ctrl_img_1", "ctrl_img_2", "ctrl_img_3")


def translate_samples(settings: Settings, job: Job, architecture: Architecture) -> None:
    if settings.flag("train.disable_sampling") or not job.names_under("sample"):
        settings.put("validation.every", 0, "train.disable_sampling")
        settings.note(NOT_NEEDED, "sampling is turned off", *job.names_under("sample"))
        return
    put_steps(settings, "sample.sample_every", "validation.every")
    size = f"{settings.number('sample.width')}x{settings.number('sample.height')}"
    settings.put("validation.resolution", size, "sample.width", "sample.height")
    settings.copy({"sample.sample_steps": "validation.inference_steps"}, numbers=True)
    settings.copy({"sample.seed": "validation.seed"} if settings.number("sample.seed") >= 0 else {}, numbers=True)
    guidance = max(0, settings.number("sample.guidance_scale") - 1 + architecture.no_guidance)
    how = "" if architecture.no_guidance else "less 1, since this pipeline's scale starts at 0"
    settings.put("validation.guidance", round(guidance, 6), "sample.guidance_scale", how=how)
    if settings.number("sample.guidance_rescale"):
        settings.copy({"sample.guidance_rescale": "validation.guidance_rescale"}, numbers=True)
    if architecture.takes_negative_prompt and settings.text("sample.neg").lower() != "false":
        settings.copy({"sample.neg": "validation.negative_prompt"})
    _prompts(settings, job, architecture)


def _prompts(settings: Settings, job: Job, architecture: Architecture) -> None:
    """Each is a text with options such as `--ctrl_img FILE` after it; in `samples`, it also has keys of its own."""
    items = [name for name in job.settings if re.fullmatch(r"sample\.samples\.\d+\.prompt", name)]
    texts = [(name, settings.text(name)) for name in items]
    texts = texts or [("sample.prompts", str(each)) for each in as_list(settings.get("sample.prompts"))]
    prompts, edits, dropped = [], [], set()
    for name, text in texts:
        prompt, options = split_prompt(text.replace("[trigger]", settings.text("trigger_word")))
        keys = [f"{name.removesuffix('prompt')}{key}" for key in REFERENCES] if items and architecture.edits else []
        files = [str(job.places.find(settings, key) or settings.text(key)) for key in filter(settings.text, keys)]
        if architecture.edits and "ctrl_img" in options:
            files = [options.pop("ctrl_img"), *files[1:]]
        if files:
            edits.append({"prompt": prompt, "references": list(dict.fromkeys(files))})
        else:
            prompts.append(prompt)
        settings.note(TRANSLATED, "validation.edits", *filter(settings.text, keys))
        dropped |= {(name, option) for option in options}
    for key, values in (("validation.prompts", prompts), ("validation.edits", edits)):
        if values:
            settings.put(key, values)
    settings.note(TRANSLATED, "validation.prompts and validation.edits", *dict(texts))
    for name, option in sorted(dropped):
        settings.note(UNSUPPORTED, f"--{option} is left out, since all prompts are generated alike", name)


def translate_saves(settings: Settings) -> None:
    put_steps(settings, "save.save_every", "checkpoint.every")
    put_kept_checkpoints(settings, "save.max_step_saves_to_keep")
    put_precision(settings, "save.dtype", "export.dtype")
    if settings.flag("save.push_to_hub") and put_hub_export(settings, "save.hf_repo_id", "save.push_to_hub"):
        if settings.text("save.hf_private"):
            settings.put("export.private", settings.flag("save.hf_private"), "save.hf_private")
        else:
            settings.note(UNSUPPORTED, "a new repository is private unless export.private is false", "save.hf_repo_id")
    trackers = ["tensorboard"] if settings.text("log_dir") else []
    if settings.flag("logging.use_wandb"):
        trackers.append("wandb")
        settings.copy({"logging.project_name": "tracking.project", "logging.run_name": "tracking.name"})
    if trackers:
        settings.put("tracking.trackers", trackers, "log_dir", "logging.use_wandb")
