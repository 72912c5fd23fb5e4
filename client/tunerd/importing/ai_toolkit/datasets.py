"""Translates ai-toolkit's `datasets`, and the settings of the run that tunerd keeps on a dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunerd.importing.ai_toolkit.architectures import Architecture
from tunerd.importing.ai_toolkit.job_file import Job
from tunerd.importing.ai_toolkit.training import put_batch_size
from tunerd.importing.folders import images_in, put_caption_files
from tunerd.importing.places import NOT_FOUND, Places
from tunerd.importing.translation import TRANSLATED, UNSUPPORTED, Settings, Translation
from tunerd.importing.trees import as_list

DEFAULTS = {"resolution": 512, "caption_ext": "txt", "buckets": True, "caption_dropout_rate": 0}
NUMBERED_CONTROLS = ("control_path_1", "control_path_2", "control_path_3")
CAPTION_KEYS = ("default_caption", "captions", "trigger", "shuffle_tags", "tag_dropout", "keep_tags")
FIXED = {"network_weight": 1, "loss_multiplier": 1, "scale": 1}  # tunerd always acts as if they had these values.
NOT_NEEDED_REASONS = {
    "tunerd manages its own cache": ("cache_.*", "load_image_when_caching_latents", "fast_image_size"),
    "threads and buckets are chosen for you": ("num_workers", "prefetch_factor", "bucket_tolerance", "debug"),
    "only for video": ("shrink_video_to_frames", "num_frames", "fps", "do_i2v", ".*audio.*", ".*auto_frame_count.*"),
    "no effect with these settings": (
        *("type", "mask_min_value", "keep_tokens", "caption_(ext|type)", "buckets", "prior_reg", "trigger_word"),
        *("full_size_control_images", "caption_dropout_rate"),
    ),
}
UNSUPPORTED_REASONS = {
    "tunerd generates no control images": ("controls",),
    "images are only cropped and mirrored left to right": ("flip_y", "augment.*", "random_scale"),
    "captions are used as they are": ("random_triggers.*", "replacements", "use_short_captions"),
    "the run has one batch_size": ("batch_size",),
}


@dataclass(frozen=True)
class Folders:
    """Finds the folders of one of ai-toolkit's datasets."""

    settings: Settings
    places: Places
    indices: range  # Those of the spec's datasets that it becomes.

    def find(self, name: str, key: str) -> str:
        if found := self.places.find(self.settings, name):
            return str(found)
        for index in self.indices:
            self.settings.lose(name, NOT_FOUND, f"datasets.{index}.{key}")
        return self.settings.text(name)


def translate_datasets(translation: Translation, run: Settings, job: Job, architecture: Architecture) -> None:
    datasets: list[dict[str, Any]] = []
    for index, given in enumerate(job.datasets):
        dataset: dict[str, Any] = {}
        labels = {name: f"datasets.{index}.{name}" for name in (*given, *DEFAULTS, "folder_path")}
        settings = Settings(translation, dataset, given, DEFAULTS, labels)
        if settings.text(source := "dataset_path" if settings.text("dataset_path") else "folder_path"):
            sizes = _resolutions(settings)
            folders = Folders(settings, job.places, range(len(datasets), len(datasets) + len(sizes)))
            settings.put("path", folders.find(source, "path"), source)
            _captions(settings, run, Path(dataset["path"]), f"datasets.{len(datasets)}")
            rate = settings.number("caption_dropout_rate")
            settings.share(translation.values, "caption_dropout", rate, "caption_dropout_rate")
            _partners(settings, folders, [name for name in given if name.startswith("control_path")], architecture)
            _mixing(settings, run)
            datasets += (dataset | {"resolution": each, "folder_repeats": False} for each in sizes)
        else:
            settings.lose(source, "the dataset names no images", "datasets")
        settings.close(NOT_NEEDED_REASONS, UNSUPPORTED_REASONS)
    run.note(TRANSLATED, "the datasets' trigger, and [trigger] in the prompts", "trigger_word")
    preserved = _preserved(run, datasets) if job.names_under("network") else []
    put_batch_size(run, doubled=bool(preserved))
    translation.values["datasets"] = datasets + preserved


def _captions(settings: Settings, run: Settings, path: Path, key: str) -> None:
    """ai-toolkit puts the trigger before any caption that lacks it, even an empty one."""
    trigger = "" if settings.flag("is_reg") else settings.text("trigger_word") or run.text("trigger_word")
    if trigger:
        settings.put("trigger", trigger, "trigger_word")
    if default := settings.text("default_caption") or trigger:
        settings.put("default_caption", default, "default_caption")
    if not path.is_file():
        source = "caption_type" if settings.text("caption_type") else "caption_ext"
        put_caption_files(settings, source, images_in(path, recursive=True), key, has_default=bool(default))
    if shuffles := settings.flag("shuffle_tokens"):
        settings.put("shuffle_tags", True, "shuffle_tokens")
    if drops := settings.number("token_dropout_rate"):
        settings.put("tag_dropout", drops, "token_dropout_rate")
    if (shuffles or drops) and settings.number("keep_tokens"):
        settings.copy({"keep_tokens": "keep_tags"}, numbers=True)


def _partners(settings: Settings, folders: Folders, controls: list[str], architecture: Architecture) -> None:
    """The masks, and the control images, which the settings `controls` name."""
    if settings.flag("alpha_mask"):
        settings.put("alpha_mask", True, "alpha_mask")
    elif settings.text("mask_path"):
        settings.put("masks", folders.find("mask_path", "masks"), "mask_path")
    if settings.flag("alpha_mask") or settings.text("mask_path"):
        settings.copy({"mask_min_value": "unmasked_weight"}, numbers=True)
        if settings.flag("invert_mask"):
            settings.lose("invert_mask", "white is always trained on, so invert the masks' files and remove it")
    sources = list(filter(settings.text, NUMBERED_CONTROLS)) or [name for name in controls if settings.get(name)]
    if sources and architecture.edits:
        settings.put("references", [folders.find(name, "references") for name in sources], *sources)
    elif sources:
        settings.lose(sources[0], "in tunerd this model takes no control images; remove it to train without them")


def _resolutions(settings: Settings) -> list[str]:
    is_square = settings.flag("square_crop") or not settings.flag("buckets")
    given = as_list(settings.get("resolution")) or [DEFAULTS["resolution"]]
    sides = [settings.number_in("resolution", str(side)) for side in given]
    how = "one dataset for each resolution" if len(sides) > 1 else "resolution"
    settings.note(TRANSLATED, how, "resolution", with_defaults=True)
    settings.note(TRANSLATED, "resolution", *(("square_crop", "buckets") if is_square else ()))
    return [f"{side}x{side}" if is_square else str(side) for side in sides]


def _mixing(settings: Settings, run: Settings) -> None:
    if settings.number("num_repeats"):
        settings.copy({"num_repeats": "repeats"}, numbers=True)
    for name, key, value in (("flip_x", "flip", True), ("random_crop", "crop", "random")):
        if settings.flag(name):
            settings.put(key, value, name)
    if settings.number("num_frames") > 1:
        settings.lose("num_frames", "video jobs are not imported; write the spec by hand")
    if settings.flag("is_reg"):
        settings.put("prior_preservation", run.number("train.reg_weight"), "is_reg")
        run.note(TRANSLATED, "prior_preservation", "train.reg_weight")
        if settings.flag("prior_reg"):
            settings.put("prior_target", "base", "prior_reg")
    settings.fixed(FIXED)


def _preserved(run: Settings, datasets: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Output preservation holds the adapter to the base model on the same images, under a caption with no trigger."""
    kinds = ("train.diff_output_preservation", "train.blank_prompt_preservation")
    if not (name := next(filter(run.flag, kinds), "")):
        return []
    caption, weight = run.text(f"{name}_class"), run.number(f"{name}_multiplier")
    run.note(TRANSLATED, "each dataset again, with prior_target: base", name, f"{name}_multiplier", f"{name}_class")
    if name == kinds[0]:
        run.note(UNSUPPORTED, "the class is the whole preserved caption, not a word in each image's caption", name)
    prior: dict[str, Any] = {"caption": caption} if caption else {"captions": "none"}
    prior |= {"prior_preservation": weight, "prior_target": "base"}
    return [
        {key: value for key, value in dataset.items() if key not in CAPTION_KEYS} | prior
        for dataset in datasets
        if "prior_preservation" not in dataset
    ]
