"""Translates SimpleTuner's multidatabackend.json."""

import math
from collections.abc import Mapping
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.simpletuner_files import Config
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Note, Settings, Translation

# A dataset takes these from the run's flags, unless it has its own.
SHARED = (
    *("resolution", "resolution_type", "minimum_image_size", "aspect_bucket_alignment", "caption_strategy"),
    *("instance_prompt", "prepend_instance_prompt", "only_instance_prompt"),
    *("parquet_caption_column", "parquet_filename_column"),
)
DEFAULTS = {"resolution": 1024, "resolution_type": "pixel_area", "caption_strategy": "filename"}
NOT_NEEDED_REASONS = {
    "only names or classifies the dataset": ("id", "type", "dataset_type", "default", "conditioning_type"),
    "tunerd manages its own cache": (
        *("(text|image)_embeds", ".*cache.*", "hash_filenames", "metadata_backend", "skip_file_discovery"),
        *("scan_for_errors", "write_batch_size", r"parquet\.((width|height)_column|identifier_includes_extension)"),
    ),
    "an image is always scaled to cover its bucket": ("maximum_image_size", "target_downsample_size"),
    "no effect without crop": ("crop_style", "crop_aspect"),
    "read from the daemon's AWS_* variables": ("aws_(region_name|endpoint_url|access_key_id|secret_access_key)",),
    "no image is dropped to fill a batch": ("ignore_epochs",),
    "no caption uses this prompt": ("instance_prompt",),
}
UNSUPPORTED_REASONS = {
    "buckets follow the images, from 1:4 to 4:1": ("crop_aspect_buckets", "(min|max)imum_aspect_ratio"),
    "give each dataset a `weight`, which is its share of the samples": ("probability",),
    "captions are used as they are": ("caption_filter_list", r"parquet\.fallback_caption_column"),
}


def translate_datasets(translation: Translation, config: Config, backends: Any, shared: Mapping[str, Any]) -> None:
    if not isinstance(backends, list) or not all(isinstance(each, Mapping) for each in backends):
        raise RefusedError("The data backend config must be a list of datasets.")
    by_id = {str(each.get("id")): each for each in backends}
    for index, backend in enumerate(backends):
        name, kind = str(backend.get("id", index)), str(backend.get("dataset_type") or "image")
        given = {key: value for key, value in backend.items() if key != "parquet"}
        given |= {f"parquet.{key}": value for key, value in dict(backend.get("parquet") or {}).items()}
        dataset: dict[str, Any] = {}
        labels = {key: f"{name}.{key}" for key in (*given, *SHARED)}
        settings = Settings(translation, dataset, given, DEFAULTS | dict(shared), labels)
        if settings.flag("disabled") or settings.flag("disable"):
            translation.notes.append(Note(NOT_NEEDED, name, "the dataset is disabled"))
        elif kind.endswith("_embeds"):
            translation.notes.append(Note(NOT_NEEDED, name, "tunerd manages its own cache"))
            if settings.text("caption_filter_list"):
                settings.note(UNSUPPORTED, "captions are used as they are", "caption_filter_list")
        elif kind == "conditioning" and settings.text("conditioning_type") in ("", "controlnet"):
            translation.notes.append(Note(TRANSLATED, name, "conditioning, which is cropped as its images are"))
        elif kind not in ("image", "eval") or not (place := _location(config, backend)):
            why = "only images, in a folder or on S3, can be trained on"
            translation.notes.append(Note(UNSUPPORTED, name, why))
        else:
            settings.put("path", place, "instance_data_dir", "aws_bucket_name", "aws_data_prefix")
            _captions(settings, config, place)
            _sizing(settings)
            _mixing(settings)
            partner = settings.get("conditioning_data")
            partner = by_id.get(str(partner[0] if isinstance(partner, list) and len(partner) == 1 else partner))
            if partner and partner.get("conditioning_type") in (None, "controlnet"):
                settings.put("conditioning", _location(config, partner), "conditioning_data")
            settings.close(NOT_NEEDED_REASONS, UNSUPPORTED_REASONS)
            owner = translation.values.setdefault("validation", {}) if kind == "eval" else translation.values
            owner.setdefault("datasets", []).append(dataset | {"folder_repeats": False})


def side_of(resolution: float, unit: str, alignment: float) -> int:
    """The side of a square of this resolution. SimpleTuner's megapixel is a million pixels, and it aligns the side."""
    if unit != "area":
        return round(resolution)
    return int(max(1, round(math.sqrt(max(resolution, 0) * 1e6) / alignment)) * alignment)


def _location(config: Config, backend: Mapping[str, Any]) -> str:
    kind = str(backend.get("type") or "local").strip().lower()
    if kind == "aws" and backend.get("aws_bucket_name"):
        return f"s3://{backend['aws_bucket_name']}/{backend.get('aws_data_prefix') or ''}".rstrip("/")
    is_local = kind == "local" and backend.get("instance_data_dir")
    return config.locate(str(backend["instance_data_dir"])) if is_local else ""


def _captions(settings: Settings, config: Config, place: str) -> None:
    strategy, prompt = settings.text("caption_strategy").replace("_", ""), settings.text("instance_prompt")
    if strategy == "instanceprompt" or settings.flag("only_instance_prompt"):
        settings.put("caption", prompt, "caption_strategy", "only_instance_prompt", "instance_prompt")
        return
    if prompt and settings.flag("prepend_instance_prompt"):
        settings.put("trigger", prompt, "instance_prompt", "prepend_instance_prompt")
    if strategy == "parquet" and (table := settings.text("parquet.path")):
        root = "/".join(place.split("/")[:3])
        settings.put("path", f"{root}/{table}" if place.startswith("s3://") else config.locate(table), "parquet.path")
        settings.put("image_folder", place, "caption_strategy")
        for theirs, ours in (("filename_column", "image_column"), ("caption_column", "caption_column")):
            settings.copy({f"parquet_{theirs}": ours, f"parquet.{theirs}": ours})
    elif strategy == "textfile":
        settings.put("captions", ".txt", "caption_strategy")
        settings.put("caption_per_line", True)
    else:
        settings.choose("caption_strategy", "captions", {"filename": "filename"}, "captions come from files or a table")


def _sizing(settings: Settings) -> None:
    unit, min_size = settings.text("resolution_type"), settings.number("minimum_image_size")
    if unit not in ("pixel", "area", "pixel_area"):
        raise RefusedError(f"resolution_type is {unit!r}, and must be pixel, area or pixel_area.")
    side = side_of(settings.number("resolution"), unit, settings.number("aspect_bucket_alignment") or 64)
    crops = settings.flag("crop")
    is_square = crops and settings.text("crop_aspect") in ("", "square")
    sources = ("resolution", "crop_aspect") if is_square else ("resolution",)
    settings.put("resolution", f"{side}x{side}" if is_square else side, *sources)
    if unit == "pixel" and not is_square:
        settings.put("sizing", "shorter-edge", "resolution_type")
    else:
        settings.note(TRANSLATED, "resolution", "resolution_type")
    if crops:
        style = settings.text("crop_style") or "random"
        settings.put("crop", "random" if style == "random" else "center", "crop")
        is_known = style in ("random", "center", "centre")
        kind, text = (TRANSLATED, "crop") if is_known else (UNSUPPORTED, "the centre is used")
        settings.note(kind, text, "crop_style")
        if not is_square:
            settings.note(NOT_NEEDED, "each image goes to the nearest bucket", "crop_aspect")
    if min_size:
        megapixels = (min_size * 1e6 if unit == "area" else min_size**2) / 1024**2
        settings.put("min_size", round(min_size) if unit == "pixel" else f"{megapixels:.6f}", "minimum_image_size")


def _mixing(settings: Settings) -> None:
    if repeats := settings.number("repeats"):
        settings.put("repeats", repeats + 1, "repeats", how="which counts the first pass too")
    if settings.number("probability") == 1:
        settings.note(NOT_NEEDED, "this is the default", "probability")
    for name in filter(settings.flag, ("is_regularisation_data", "is_regularization_data")):
        settings.put("prior_preservation", 1, name, how="which makes them half of all samples")
        settings.note(UNSUPPORTED, "the target is the images themselves, not the base model's output", name)
