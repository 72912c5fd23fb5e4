"""Translates kohya's datasets: those of a dataset config, or the folders that its flags name."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.folders import images_in
from tunerd.importing.kohya import tables
from tunerd.importing.kohya.given import Given
from tunerd.importing.kohya.sources import Project, read_config
from tunerd.importing.kohya.subsets import numbered_folders, translate_subset
from tunerd.importing.places import Places
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, Note, Settings, Translation
from tunerd.importing.trees import is_list_of_tables

# kohya sets these for each dataset, and tunerd for the whole run.
RUN_KEYS = {
    "batch_size": "batch_size",
    "caption_dropout_rate": "caption_dropout",
    "validation_split": "validation.split",
}


@dataclass
class Data:
    """What the rest of the run needs to know about the datasets."""

    shared: dict[str, float] = field(default_factory=dict)  # By the spec keys in RUN_KEYS.
    samples: int = 0  # In one of kohya's epochs. 0 if the images could not be counted.
    has_class_images: bool = False


def translate_datasets(
    translation: Translation, project: Project, flags: Settings, defaults: Given, *, is_controlnet: bool
) -> Data:
    """`defaults` are the flags that a subset takes unless it, its dataset or `general` says otherwise."""
    config, places = project.dataset_config, project.places
    if config is not None:
        flags.note(NOT_NEEDED, "the dataset config that you gave replaces it", "dataset_config")
    elif file := places.find(flags, "dataset_config"):
        config = read_config(file)
        flags.note(TRANSLATED, "datasets", "dataset_config")
    elif flags.text("dataset_config"):
        flags.lose("dataset_config", "there is no such file; add its path to the command", "datasets.0.path")
    layers = list(_folder_subsets(flags, places) if config is None else _config_subsets(config))
    data, counts, used = Data(), [], set[str]()
    for general, dataset_layer, own in layers:
        given = defaults | general | dataset_layer | own
        used |= set(given.labels.values())
        dataset: dict[str, Any] = {}
        subset = given.settings(translation, dataset, tables.DATASET_DEFAULTS)
        is_held_out = subset.number("validation_split") >= 1
        datasets, key = translation.next_dataset(is_held_out=is_held_out)
        datasets.append(dataset)
        is_masked = flags.flag("masked_loss")
        count = translate_subset(subset, places, key, "conditioning" if is_controlnet else "masks" if is_masked else "")
        if is_held_out:
            subset.note(TRANSLATED, "validation.datasets", "validation_split")
        elif subset.flag("is_reg"):
            data.has_class_images = True
            subset.put("prior_preservation", subset.number("prior_loss_weight"), "is_reg", "prior_loss_weight")
        else:
            counts.append(count - math.floor(count * subset.number("validation_split")))
            for name, ours in RUN_KEYS.items():
                subset.share(data.shared, ours, subset.number(name), name)
        subset.close(tables.DATASET_NOT_NEEDED_REASONS, tables.DATASET_UNSUPPORTED_REASONS)
    labels = dict.fromkeys(label for each in layers for given in (defaults, *each) for label in given.labels.values())
    translation.notes += (Note(NOT_NEEDED, label, "each subset has its own") for label in labels if label not in used)
    for key, value in data.shared.items():
        if value and key != "batch_size":
            flags.put(key, value)
    flags.note(TRANSLATED, "the masks of each dataset that has them", "masked_loss")
    data.samples = sum(counts) * (2 if data.has_class_images else 1) if all(counts) else 0
    return data


def _config_subsets(config: Any) -> Iterator[tuple[Given, Given, Given]]:
    """Yields `general`, the dataset and the subset."""
    datasets = _tables(config, "datasets", "The dataset config")
    if not isinstance(config.get("general", {}), Mapping):
        raise RefusedError("In the dataset config, `general` must be a table: [general].")
    strays = {name: value for name, value in config.items() if name not in ("general", "datasets")}
    general = Given.of(strays, "") | Given.of(config.get("general", {}), "general.")
    for index, dataset in enumerate(datasets):
        label = f"datasets[{index}]"
        shared = Given.of({name: value for name, value in dataset.items() if name != "subsets"}, f"{label}.")
        for number, subset in enumerate(_tables(dataset, "subsets", label)):
            yield general, shared, Given.of(subset, f"{label}.subsets[{number}].")


def _tables(owner: Any, name: str, label: str) -> list[Mapping[str, Any]]:
    found = owner.get(name) if isinstance(owner, Mapping) else None
    if not found or not is_list_of_tables(found):
        header = "datasets" if name == "datasets" else f"datasets.{name}"
        raise RefusedError(f"{label} has no list of {name}. Start each with [[{header}]], in double brackets.")
    return list(found)


def _folder_subsets(flags: Settings, places: Places) -> Iterator[tuple[Given, Given, Given]]:
    """Without a dataset config, a subset is a metadata file, a ControlNet's folder, or a folder such as `10_fox`."""
    if flags.text("in_json") or flags.text("conditioning_data_dir") or flags.text("image_dir"):
        names = {"in_json": "metadata_file", "train_data_dir": "image_dir", "image_dir": "image_dir"}
        names |= {"conditioning_data_dir": "conditioning_data_dir"}
        yield Given(), Given(), _from_flags(flags, {ours: name for name, ours in names.items() if flags.text(name)})
        return
    for name in ("train_data_dir", *(["reg_data_dir"] if flags.text("reg_data_dir") else [])):
        parent = places.find(flags, name)
        numbered = numbered_folders(parent) if parent else {}
        kind = (
            Given({"is_reg": True}, {"is_reg": f"is_reg (from {flags.label(name)})"})
            if name == "reg_data_dir"
            else Given()
        )
        if not parent or not numbered:  # The subset keeps the flags' settings, for a folder that --set may give.
            yield Given(), kind, _from_flags(flags, {"image_dir": name})
        elif _reads_alike(parent, numbered):
            yield Given(), kind, _from_flags(flags, {"parent_dir": name})
        else:
            flags.note(TRANSLATED, "datasets, one for each of its numbered folders", name)
            for child, count in numbered.items():
                values = {"image_dir": str(child), "num_repeats": count, "class_tokens": child.name.partition("_")[2]}
                yield Given(), kind, Given.of(values, f"{child.name}: ")


def _reads_alike(parent: Path, numbered: Mapping[Path, int]) -> bool:
    """Whether tunerd's `folder_repeats` finds in `parent` just the images and repeats that kohya does."""
    has_no_others = len(images_in(parent, recursive=True)) == sum(len(images_in(child)) for child in numbered)
    return has_no_others and all(re.fullmatch(r"[1-9]\d{0,2}_.+", child.name) for child in numbered)


def _from_flags(flags: Settings, names: Mapping[str, str]) -> Given:
    """`names` maps a subset's keys to the flags that stand for them."""
    flags.note(TRANSLATED, "datasets", *names.values())
    values = {key: flags.text(name) for key, name in names.items()}
    return Given(values, {key: flags.label(name) for key, name in names.items()})
