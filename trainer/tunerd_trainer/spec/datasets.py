"""Checks the value of each key of a dataset."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from tunerd_proto.dataset_files import CONTROL, paths_of
from tunerd_proto.v1 import DatasetSpec, Problem, RunSpec
from tunerd_trainer.core.buckets import Canvas, buckets_of, least_size
from tunerd_trainer.core.choices import METHOD_ROLES
from tunerd_trainer.core.text import MAX_CAPTION, is_code_page
from tunerd_trainer.core.text_settings import encodes_captions_live, varies_tags
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.priors import base_target_problems, cannot_generate, prior_problems
from tunerd_trainer.spec.values import Range, choice_problems, range_problems, size_problems
from tunerd_trainer.storage.paths import url_error

MAX_DATASETS, MAX_PATH = 1000, 4096
RANGES = {"tag_dropout": Range(0, 1, 0.1), "keep_tags": Range(0, 1000, 1), "unmasked_weight": Range(0, 1, 0.1)}
# A dataset may give at most one key of each group.
MASK_KEYS, CONTROL_KEYS = ("masks", "mask_column", "alpha_mask"), ("conditioning", "conditioning_column")
REPEATS, WEIGHT, MAX_SKIPPED = Range(1, 10_000, 1), Range(0.01, 100, 1), Range(0, 1, 0.5)
SHARD_GROUP = Range(1, 1000, 4)
# For each key: a regex, its description for the error message, and the default.
FORMS = {
    "captions": (
        r"auto|filename|embedded|none|\.[^./]{1,32}",
        "auto, filename, embedded, none, or a file ending such as .tags",
        "auto",
    ),
    "background": (r"white|black|gr[ae]y|#[0-9A-Fa-f]{6}", "white, black, gray or #RRGGBB", "white"),
}


def dataset_problems(
    datasets: Sequence[DatasetSpec], canvas: Canvas | None, key: str = "datasets"
) -> Iterator[Problem]:
    """`datasets` must have their defaults filled in."""
    if not datasets and key == "datasets":
        fix = "Add `datasets: [{path: FOLDER}]`."
        yield Problem(code="REQUIRED", field=key, reason="The spec has no dataset.", fix=fix)
    elif len(datasets) > MAX_DATASETS:
        reason, fix = f"The spec has {len(datasets):,} datasets.", f"Give at most {MAX_DATASETS:,}."
        yield Problem(code="OUT_OF_RANGE", field=key, reason=reason, fix=fix)
        return
    elif datasets and all(dataset.HasField("weight") and not dataset.weight for dataset in datasets):
        yield fixable("OUT_OF_RANGE", key, "Every dataset has the weight 0.", [f"{key}[0].weight=1"])
    elif datasets and key == "datasets" and all(dataset.prior_preservation for dataset in datasets):
        reason = "Every dataset sets prior_preservation, so there are only class images and no subject to learn."
        yield fixable("OUT_OF_RANGE", key, reason, [f"{key}[0].prior_preservation=null"])
    for index, dataset in enumerate(datasets):
        for name, path in (({} if dataset.HasField("generate") else {"path": ""}) | paths_of(dataset)).items():
            yield from path_problems(path, f"{key}[{index}].{name}")
        yield from prior_problems(dataset, f"{key}[{index}]")
        yield from _rival_problems(dataset, f"{key}[{index}]")
        yield from _caption_problems(dataset, f"{key}[{index}]")
        yield from _shaping_problems(dataset, f"{key}[{index}]", canvas)


def control_problems(datasets: Sequence[DatasetSpec], method: str, key: str = "datasets") -> Iterator[Problem]:
    """Checks the keys that only some methods take. One that trains on control images needs them in each dataset."""
    users = [each for each, roles in METHOD_ROLES.items() if CONTROL in roles]
    for index, dataset in enumerate(datasets[:MAX_DATASETS]):
        yield from base_target_problems(dataset, f"{key}[{index}]", method)
        given = [f"{key}[{index}].{name}" for name in CONTROL_KEYS if getattr(dataset, name)]
        if given and method not in users:
            reason = f"Only the method {' or '.join(users)} takes conditioning images, but the method is {method}."
            yield fixable("WRONG_METHOD", given[0], reason, [f"{each}=null" for each in given], [f"method={users[0]}"])
        elif dataset.generate and method in users:
            yield cannot_generate(f"{key}[{index}]", f"The method {method} needs a conditioning image")
        elif not given and method in users:
            reason = f"The method {method} needs a conditioning image for each image."
            column = f"--set {key}[{index}].conditioning_column=conditioning_image"
            fix = f"Give their folder or, for a table, name their column, as in {column}"
            yield Problem(code="REQUIRED", field=f"{key}[{index}].conditioning", reason=reason, fix=fix)


def path_problems(path: str, field: str) -> Iterator[Problem]:
    fix = (
        "Give a folder of images or a table, on the daemon's machine or as s3://BUCKET/KEY, gs://BUCKET/KEY or "
        "hf://datasets/OWNER/NAME."
    )
    if not path:
        yield Problem(code="REQUIRED", field=field, reason="The dataset has no path.", fix=fix)
    elif fault := "it is too long or contains NUL" if "\0" in path or len(path) > MAX_PATH else url_error(path):
        yield Problem(code="BAD_PATH", field=field, reason=f"The dataset path is invalid: {fault}.", fix=fix)


def _rival_problems(dataset: DatasetSpec, field: str) -> Iterator[Problem]:
    for keys, noun in ((MASK_KEYS, "mask"), (CONTROL_KEYS, "conditioning image")):
        if len(given := [key for key in keys if getattr(dataset, key)]) > 1:
            reason = f"An image has one {noun}, but the dataset sets {' and '.join(given)}."
            fixes = ([f"{field}.{key}=null" for key in given if key != kept] for kept in given)
            yield fixable("UNKNOWN_VALUE", f"{field}.{given[1]}", reason, *fixes)


def _caption_problems(dataset: DatasetSpec, field: str) -> Iterator[Problem]:
    for name in ("caption", "default_caption", "trigger"):
        if len(getattr(dataset, name)) > MAX_CAPTION:
            reason = f"The {name} is longer than {MAX_CAPTION:,} characters."
            yield Problem(code="OUT_OF_RANGE", field=f"{field}.{name}", reason=reason, fix="Shorten it.")
    if dataset.encoding and not is_code_page(dataset.encoding):
        reason = f"{dataset.encoding[:80]!r} is not a code page such as cp1252, cp1251, cp932 or gb18030."
        yield fixable("UNKNOWN_VALUE", f"{field}.encoding", reason, [f"{field}.encoding=null"])
    yield from _form_problems(dataset, field, "captions")


def _shaping_problems(dataset: DatasetSpec, field: str, canvas: Canvas | None) -> Iterator[Problem]:
    yield from range_problems(f"{field}.repeats", dataset.repeats, REPEATS)
    if dataset.weight:
        yield from range_problems(f"{field}.weight", dataset.weight, WEIGHT)
    if dataset.HasField("shard_group"):
        yield from range_problems(f"{field}.shard_group", dataset.shard_group, SHARD_GROUP)
    for name, allowed in RANGES.items():
        yield from range_problems(f"{field}.{name}", getattr(dataset, name), allowed)
    yield from range_problems(f"{field}.max_skipped", dataset.max_skipped, MAX_SKIPPED)
    yield from choice_problems(f"{field}.sizing", dataset.sizing, ("area", "shorter-edge"))
    yield from choice_problems(f"{field}.crop", dataset.crop, ("center", "random", "square"))
    yield from _form_problems(dataset, field, "background")
    if canvas:
        yield from size_problems(f"{field}.resolution", partial(buckets_of, dataset), canvas)
    if canvas and dataset.min_size.strip():
        yield from size_problems(f"{field}.min_size", partial(least_size, dataset), canvas)


def _form_problems(dataset: DatasetSpec, field: str, name: str) -> Iterator[Problem]:
    (pattern, wording, default), value = FORMS[name], getattr(dataset, name)
    if not re.fullmatch(pattern, value):
        reason = f"{value[:80]!r} is not {wording}."
        yield fixable("UNKNOWN_VALUE", f"{field}.{name}", reason, [f"{field}.{name}={default}"])


def new_tag_problems(datasets: Sequence[DatasetSpec], spec: RunSpec) -> Iterator[Problem]:
    """For a swap to `datasets`, in a run that began with `spec`."""
    for index, dataset in enumerate(() if encodes_captions_live(spec) else datasets):
        if varies_tags(dataset):
            reason = "The run caches its encoded captions, so it cannot begin to shuffle or drop their tags."
            fix = (
                "Start a new run from its result: with `tunerd start --from`, or with `tunerd train`, another --output "
                "and the exported file as lora.init (for a full fine-tune, the folder as model.path)."
            )
            yield Problem(code="CANNOT_CHANGE", field=f"datasets[{index}]", reason=reason, fix=fix)
