"""Translates OneTrainer's concepts, which are its datasets, and its samples."""

import re
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.folders import images_in, put_caption_files
from tunerd.importing.onetrainer import tables
from tunerd.importing.places import NOT_FOUND, Places
from tunerd.importing.samples import put_samples
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings, Translation
from tunerd.importing.trees import is_list_of_tables, leaves
from tunerd.spec.parsing import read_file, read_prompts

DISABLED = {"it is disabled": (".*",)}


def translate_concepts(translation: Translation, config: Settings, places: Places) -> int:
    """Returns the samples in one epoch, or 0 if the images could not be counted."""
    counts = []
    for index, given in enumerate(_entries(config, places, "concepts", "concept_file_name")):
        dataset: dict[str, Any] = {}
        labels = {name: f"concepts[{index}].{name}" for name in (*given, "path")}
        concept = Settings(translation, dataset, given, tables.CONCEPT_DEFAULTS, labels)
        is_held_out = concept.text("type") == "VALIDATION" or concept.flag("validation_concept")
        if not concept.flag("enabled") or (is_held_out and not config.flag("validation")):
            concept.close(DISABLED, {})
            continue
        datasets, key = translation.next_dataset(is_held_out=is_held_out)
        datasets.append(dataset)
        images = _images(concept, places, key)
        count = _repeats(concept, len(images))
        counts += [] if is_held_out else [count]
        _captions(concept, places, images, key)
        _augmentations(concept, dataset, config)
        concept.note(TRANSLATED, key, "enabled", "type", "validation_concept")
        concept.close(tables.CONCEPT_NOT_NEEDED_REASONS, tables.CONCEPT_UNSUPPORTED_REASONS)
    if not counts:  # As in a preset. The dataset keeps the run's settings, for the folder that --set gives.
        config.lose("concept_file_name", "no concept was found to train on", "datasets.0.path")
        translation.values["datasets"] = [_run_settings(config, config, "resolution")]
    return sum(counts) if all(counts) else 0


def translate_samples(translation: Translation, config: Settings, places: Places, model: tables.Model) -> bool:
    """Returns whether there are any."""
    samples = []
    for index, given in enumerate(_entries(config, places, "samples", "sample_definition_file_name")):
        labels = {name: f"samples[{index}].{name}" for name in given}
        sample = Settings(translation, {}, given, {"enabled": True, "width": 512, "height": 512}, labels)
        if sample.flag("enabled"):
            samples.append(sample)
        else:
            sample.close(DISABLED, {})
    if samples:
        keys = {"seed": "seed", "diffusion_steps": "inference_steps", "cfg_scale": "guidance"}
        keys |= {} if model.embeds_guidance else {"negative_prompt": "negative_prompt"}
        put_samples(config, samples, keys)
    for sample in samples:
        sample.close({"no effect here": ("enabled", "__version", "frames", "length")}, tables.UNSUPPORTED_REASONS)
    return bool(samples)


def _entries(config: Settings, places: Places, name: str, file_name: str) -> list[dict[str, Any]]:
    """An exported config has the list itself. A saved one names its file."""
    if (entries := config.get(name)) is not None:
        config.note(TRANSLATED, "each of its settings is listed", name)
        config.note(NOT_NEEDED, f"the config has the {name} itself", file_name)
    elif file := places.find(config, file_name):
        entries = read_file(file)
        config.note(TRANSLATED, "each of its settings is listed", file_name)
    if not is_list_of_tables(entries or []):
        raise RefusedError(f"OneTrainer's {name} must be a list, with a table of settings for each.")
    return [leaves(each) for each in entries or []]


def _images(concept: Settings, places: Places, key: str) -> list[Path]:
    folder, is_recursive = places.find(concept, "path"), concept.flag("include_subdirectories")
    if images := images_in(folder, recursive=is_recursive) if folder else []:
        concept.put("path", str(folder), "path")
    else:
        concept.lose("path", "the folder has no images" if folder else NOT_FOUND, f"{key}.path")
    concept.put("subfolders", is_recursive, "include_subdirectories")
    concept.put("folder_repeats", False)
    return images


def _repeats(concept: Settings, count: int) -> int:
    """Returns the samples in one epoch of a concept with `count` images."""
    name = "repeats" if concept.is_given("repeats") else "balancing"
    exact = concept.number(name) / (count or 1 if concept.text("balancing_strategy") == "SAMPLES" else 1)
    repeats = max(1, round(exact))
    concept.put("repeats", repeats, "balancing_strategy", *([name] if repeats == exact else []))
    if repeats != exact:
        concept.note(UNSUPPORTED, f"repeats are whole, so it is {repeats}; `weight` gives any share", name)
    if concept.text("type") == "PRIOR_PREDICTION":
        how = "which makes such images half of all samples"
        concept.put("prior_preservation", concept.number("loss_weight"), "loss_weight", how=how)
        concept.put("prior_target", "base")
    else:
        concept.fixed({"loss_weight": 1})
    return round(count * repeats)


def _captions(concept: Settings, places: Places, images: list[Path], key: str) -> None:
    if (source := concept.text("text.prompt_source")) == "filename":
        concept.put("captions", "filename", "text.prompt_source")
    elif source != "concept":
        put_caption_files(concept, "text.prompt_source", images, key, suffix=".txt")
        concept.put("caption_per_line", True)
    elif (file := places.find(concept, "text.prompt_path")) and (prompts := read_prompts(file)):
        concept.put("caption", prompts[0], "text.prompt_source", "text.prompt_path")
        if len(prompts) > 1:
            concept.note(UNSUPPORTED, "only the file's first line is used", "text.prompt_path")
    else:
        concept.lose("text.prompt_path", NOT_FOUND, f"{key}.caption")
    shuffles, drops = concept.flag("text.enable_tag_shuffling"), concept.flag("text.tag_dropout_enable")
    if shuffles:
        concept.put("shuffle_tags", True, "text.enable_tag_shuffling")
    if drops:
        names = ("text.tag_dropout_probability", "text.tag_dropout_enable")
        concept.put("tag_dropout", concept.number(names[0]), *names)
        concept.fixed({"text.tag_dropout_mode": "RANDOM", "text.tag_dropout_special_tags_mode": "NONE"})
    if shuffles or drops:
        concept.copy({"text.keep_tags_count": "keep_tags"}, numbers=True)
        concept.fixed({"text.tag_delimiter": ","})


def _augmentations(concept: Settings, dataset: dict[str, Any], config: Settings) -> None:
    concept.put("crop", "random" if concept.flag("image.enable_crop_jitter") else "center", "image.enable_crop_jitter")
    if concept.flag("image.enable_random_flip"):
        concept.put("flip", True, "image.enable_random_flip")
    if concept.flag("image.enable_resolution_override"):
        concept.note(TRANSLATED, "resolution", "image.enable_resolution_override")
        dataset |= _run_settings(config, concept, "image.resolution_override")
    else:
        dataset |= _run_settings(config, config, "resolution")


def _run_settings(config: Settings, owner: Settings, name: str) -> dict[str, Any]:
    """A dataset's keys for what OneTrainer sets for the whole run. `owner` has the resolution, as `name`."""
    sizes = [each.strip() for each in owner.text(name).lower().split(",")]
    if not all(re.fullmatch(r"\d{2,5}(x\d{2,5})?", size) for size in sizes):
        raise RefusedError(f"{owner.label(name)} must be a side such as 512, a list of sides, or WIDTHxHEIGHT.")
    size = max(sizes, key=lambda size: int(size.partition("x")[0]))
    if len(sizes) > 1:
        owner.note(UNSUPPORTED, f"{size} is used; to train at the others too, repeat the dataset for each", name)
    else:
        owner.note(TRANSLATED, "each dataset's resolution", name, with_defaults=True)
    keys: dict[str, Any] = {
        "resolution": size if config.flag("aspect_ratio_bucketing") or "x" in size else f"{size}x{size}"
    }
    config.note(TRANSLATED, "each dataset's resolution", "aspect_ratio_bucketing")
    config.note(TRANSLATED, "each dataset's sidecar_masks", "masked_training")
    if not config.flag("masked_training"):
        return keys | {"sidecar_masks": False}
    config.note(TRANSLATED, "each dataset's unmasked_weight", "unmasked_weight", with_defaults=True)
    config.fixed({"unmasked_probability": 0})
    return keys | {"unmasked_weight": config.number("unmasked_weight")}
