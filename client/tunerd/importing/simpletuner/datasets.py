"""Translates SimpleTuner's multidatabackend.json."""

import math
from collections.abc import Mapping
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.simpletuner.backends import Backend, put_location
from tunerd.importing.simpletuner.files import Config
from tunerd.importing.simpletuner.partners import Run, with_partners
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings, Translation
from tunerd.importing.trees import is_list_of_tables, leaves

# A dataset takes these from the run's flags, unless it has its own.
SHARED = (
    *("resolution", "resolution_type", "minimum_image_size", "aspect_bucket_alignment", "caption_strategy"),
    *("instance_prompt", "prepend_instance_prompt", "only_instance_prompt"),
    *("parquet_caption_column", "parquet_filename_column", "disable_multiline_split"),
    "conditioning_multidataset_sampling",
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
    "the captions do not come from a column": (r"(huggingface\.)?caption_column",),
    "tags are shuffled anew each time": (r"caption_shuffle\.(count|seed|include_original|position_start|split_on)",),
    "the files are read where they are": (r"(huggingface\.)?(streaming|num_proc|auto_load)",),
}
UNSUPPORTED_REASONS = {
    "buckets follow the images, from 1:4 to 4:1": ("crop_aspect_buckets", "(min|max)imum_aspect_ratio"),
    "give each dataset a `weight`, which is its share of the samples": ("probability",),
    "captions are used as they are": ("caption_filter_list", r".*fallback_caption_column"),
    "every image is trained on": (r"(huggingface\.)?filter_func.*", "max_num_samples"),
}
PARTNER_NOT_NEEDED_REASONS = NOT_NEEDED_REASONS | {
    "these images follow those that they belong to": (
        *("resolution.*", "crop.*", "minimum_image_size", "repeats", "source_dataset_id", "instance_data_dir"),
    )
}
PARTNER_UNSUPPORTED_REASONS = {"the caption is always the target image's": ("caption_strategy",)}


def translate_datasets(translation: Translation, run: Run, entries: Any) -> None:
    if not is_list_of_tables(entries):
        raise RefusedError("The data backend config must be a list of datasets.")
    backends = [_backend(translation, run, entry, str(entry.get("id", index))) for index, entry in enumerate(entries)]
    for backend in backends:
        settings, kind = backend.settings, backend.settings.text("dataset_type") or "image"
        if backend.is_disabled:
            settings.note(NOT_NEEDED, "the dataset is disabled", *backend.names)
        elif kind.endswith("_embeds"):
            names = (name for name in backend.names if name != "caption_filter_list")
            settings.note(NOT_NEEDED, "tunerd manages its own cache", *names)
        elif kind in ("image", "eval"):
            datasets, key = translation.next_dataset(is_held_out=kind == "eval")
            datasets += _images(backend, run, backends, key)
        elif kind != "conditioning":
            settings.lose("dataset_type", "only datasets of images are imported", "datasets")
    for backend in backends:  # A conditioning dataset has its notes only once the datasets that use it are done.
        if backend.settings.text("dataset_type") == "conditioning" and not backend.is_disabled:
            backend.settings.close(PARTNER_NOT_NEEDED_REASONS, PARTNER_UNSUPPORTED_REASONS)
        else:
            backend.settings.close(NOT_NEEDED_REASONS, UNSUPPORTED_REASONS)


def _backend(translation: Translation, run: Run, entry: Mapping[str, Any], name: str) -> Backend:
    given, dataset = leaves(entry), dict[str, Any]()
    labels = {key: f"{name}.{key}" for key in (*given, *SHARED, "instance_data_dir")}
    return Backend(name, list(given), Settings(translation, dataset, given, DEFAULTS | run.shared, labels), dataset)


def _images(backend: Backend, run: Run, backends: list[Backend], key: str) -> list[dict[str, Any]]:
    """`key` is the dataset's place in the spec."""
    if not (place := put_location(backend, run.config, f"{key}.path")):
        return []
    _captions(backend.settings, run.config, place)
    _shuffling(backend.settings)
    _sizing(backend.settings)
    _mixing(backend.settings, run.method)
    return [each | {"folder_repeats": False} for each in with_partners(backend, run, backends, key)]


def side_of(resolution: float, unit: str, alignment: float) -> int:
    """The side of a square of this resolution. SimpleTuner's megapixel is a million pixels, and it aligns the side."""
    if unit != "area":
        return round(resolution)
    return int(max(1, round(math.sqrt(max(resolution, 0) * 1e6) / alignment)) * alignment)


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
        settings.put("caption_per_line", not settings.flag("disable_multiline_split"), "disable_multiline_split")
    elif strategy == "huggingface":
        settings.note(TRANSLATED, "the table's captions", "caption_strategy")
        settings.copy({"huggingface.caption_column": "caption_column", "caption_column": "caption_column"})
    else:
        settings.choose("caption_strategy", "captions", {"filename": "filename"}, "captions come from files or a table")


def _shuffling(settings: Settings) -> None:
    if settings.flag("caption_shuffle.enable") and settings.text("caption_shuffle.split_on") in ("", "comma"):
        settings.put("shuffle_tags", True, "caption_shuffle.enable")
        settings.copy({"caption_shuffle.position_start": "keep_tags"}, numbers=True)
    elif settings.flag("caption_shuffle.enable"):
        settings.note(UNSUPPORTED, "only tags between commas can be shuffled", "caption_shuffle.enable")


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


def _mixing(settings: Settings, method: str) -> None:
    if repeats := settings.number("repeats"):
        settings.put("repeats", repeats + 1, "repeats", how="which counts the first pass too")
    if settings.number("probability") == 1:
        settings.note(NOT_NEEDED, "this is the default", "probability")
    for name in filter(settings.flag, ("is_regularisation_data", "is_regularization_data")):
        if method in ("lora", "dora", "lokr"):
            settings.put("prior_preservation", 1, name, how="which makes them half of all samples")
            settings.put("prior_target", "base")
        else:
            settings.note(NOT_NEEDED, "without an adapter, SimpleTuner trains on it as on any dataset", name)
