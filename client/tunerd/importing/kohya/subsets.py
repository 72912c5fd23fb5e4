"""Translates one of kohya's subsets into a dataset."""

import json
import math
import re
from itertools import chain
from pathlib import Path

from tunerd.errors import RefusedError
from tunerd.importing.folders import images_in, put_caption_files
from tunerd.importing.places import NOT_FOUND, Places
from tunerd.importing.samples import nearest_side
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings


def translate_subset(subset: Settings, places: Places, key: str, conditioning_key: str) -> int:
    """Returns its samples in one epoch, or 0 if they cannot be counted.

    `key` is the dataset's own, such as `datasets.0`. `conditioning_key` is what `conditioning_data_dir` is used as.
    """
    if parent := places.find(subset, "parent_dir"):
        samples = _parent(subset, parent, key)
    else:
        count = _table(subset, places, key) if subset.text("metadata_file") else _folder(subset, places, key)
        subset.copy({"num_repeats": "repeats"}, numbers=True)
        samples = round(count * subset.number("num_repeats"))
    if conditioning_key:
        places.put_path(subset, "conditioning_data_dir", key, conditioning_key)
    for name, ours in {"flip_aug": "flip", "alpha_mask": "alpha_mask", "shuffle_caption": "shuffle_tags"}.items():
        if subset.flag(name):
            subset.put(ours, True, name)
    _size(subset)
    _tags(subset)
    return samples


def numbered_folders(parent: Path) -> dict[Path, int]:
    """The subfolders that have images and a name such as `10_fox`, each with its number of repeats."""
    numbers = {child: child.name.partition("_")[0] for child in sorted(parent.glob("*")) if images_in(child)}
    return {child: int(number) for child, number in numbers.items() if number.isdecimal() and int(number)}


def _parent(subset: Settings, parent: Path, key: str) -> int:
    """As in kohya, an image with no caption file then gets its folder's name."""
    subset.put("path", str(parent), "parent_dir", how="whose numbered folders give the repeats")
    images = {child: images_in(child) for child in numbered_folders(parent)}
    put_caption_files(subset, "caption_extension", list(chain(*images.values())), key, has_default=True)
    return sum(len(images[child]) * repeats for child, repeats in numbered_folders(parent).items())


def _table(subset: Settings, places: Places, key: str) -> int:
    places.put_path(subset, "image_dir", key, "image_folder")
    if not (file := places.find(subset, "metadata_file")):
        subset.lose("metadata_file", NOT_FOUND, f"{key}.path")
        return 0
    subset.put("path", str(file), "metadata_file")
    try:
        data = file.read_bytes()
        return len(data.strip().splitlines() if file.suffix == ".jsonl" else json.loads(data))
    except (OSError, ValueError, TypeError):
        subset.lose("metadata_file", "the file cannot be read as kohya's JSON metadata", f"{key}.path")
        return 0


def _folder(subset: Settings, places: Places, key: str) -> int:
    folder = places.find(subset, "image_dir")
    if images := images_in(folder) if folder else []:
        subset.put("path", str(folder), "image_dir")
        subset.put("subfolders", False)
        subset.put("folder_repeats", False)
    else:
        empty = "the folder has no images, and no subfolder with a name such as 10_fox"
        why = empty if folder else NOT_FOUND if subset.text("image_dir") else "the settings name no images"
        subset.lose("image_dir", why, f"{key}.path")
    # The prefix is the trigger, which is not put before a caption that has it.
    if default := subset.text("class_tokens") or subset.text("caption_prefix").strip(", "):
        subset.put("default_caption", default, "class_tokens")
    if images or subset.text("caption_extension") not in (".txt", ".caption"):  # Both are read by default.
        put_caption_files(subset, "caption_extension", images, key, has_default=bool(default))
    return len(images)


def _size(subset: Settings) -> None:
    if subset.flag("random_crop"):
        subset.put("crop", "random", "random_crop")
    if not (text := subset.text("resolution")):
        return
    if not (sides := re.fullmatch(r"\[?'?(\d{2,5})'?(?:\s*,\s*'?(\d{2,5})'?)?]?", text)):
        raise RefusedError(f"{subset.label('resolution')} is {text[:60]}, and must be a side, or a width and a height.")
    width, height = int(sides[1]), int(sides[2] or sides[1])
    if subset.flag("enable_bucket"):
        side = width if width == height else nearest_side(math.sqrt(width * height))
        subset.put("resolution", side, "resolution", "enable_bucket")
    else:
        size = f"{nearest_side(width)}x{nearest_side(height)}"
        subset.put("resolution", size, "resolution", "enable_bucket")
        if size != f"{width}x{height}":
            subset.note(UNSUPPORTED, f"{size} is used, which every family can take", "resolution")
        subset.note(NOT_NEEDED, "there are no buckets", "bucket_no_upscale")


def _tags(subset: Settings) -> None:
    if dropout := subset.number("caption_tag_dropout_rate"):
        subset.put("tag_dropout", dropout, "caption_tag_dropout_rate")
    if subset.number("keep_tokens") and (dropout or subset.flag("shuffle_caption")):
        subset.put("keep_tags", subset.number("keep_tokens"), "keep_tokens")
    if subset.flag("enable_wildcard"):
        subset.put("caption_per_line", True)
        subset.note(UNSUPPORTED, "a line is picked at random, but {a|b} stays as it is written", "enable_wildcard")
    if prefix := subset.text("caption_prefix").strip(", "):
        subset.put("trigger", prefix)
        subset.note(TRANSLATED, "trigger, which is put before each caption that lacks it", "caption_prefix")
    subset.fixed({"caption_separator": ",", "network_multiplier": 1})
