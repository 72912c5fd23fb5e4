"""Reads a diffusers pipeline's configs, and picks the files that training needs, without opening a weight file."""

import difflib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.family_facts import Config, FamilyFacts
from tunerd_trainer.models.layout import (
    INDEX,
    LORA_ALIASES,
    SINGLE_FILE,
    Layout,
    config_file_of,
    trained_experts,
    variant_in,
    without_variant,
)
from tunerd_trainer.problems import ProblemError, refusal

WEIGHTS = re.compile(r"(diffusion_pytorch_model|model)(-\d+-of-(?P<shards>\d+))?\.safetensors")
WEIGHTS_INDEX = re.compile(r"(diffusion_pytorch_model|model)\.safetensors\.index\.json")
# With these config keys, transformers reads files that are neither checked nor hashed.
REDIRECTING_KEYS = ("transformers_weights", "configuration_files", "fast_tokenizer_files", "gguf_file")
Variants = tuple[str | None, ...]  # None stands for the files with no variant in their names.
FULL_PRECISION_FIRST: Variants = (None, "bf16", "fp16")


def read_layout(
    label: str,
    names: Iterable[str],
    fetch: Callable[[str], Path],
    variants: Variants = FULL_PRECISION_FIRST,
    experts: str = "",
) -> Layout:
    """`names` are all the model's files, and `fetch` gives one of them as a local path.

    `variants` is the order of preference among the sets of weights that a part has. The VAE always computes in fp32.
    `experts` is the spec's `model.experts`.
    """
    names = sorted(names)

    def config(name: str) -> Config:
        if name not in names:
            raise _unusable(label, f"it has no {name}")
        path = fetch(name)
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise _unusable(label, f"its {name} cannot be read ({error})") from error

    index = config(INDEX)
    family = _with_own_parts(_detect_family(label, index), index, experts)
    files = [INDEX, *(name for name in LORA_ALIASES if name in names)]
    for part in family.parts:
        entry = index.get(part)
        library, class_name = entry if isinstance(entry, list) and len(entry) == 2 else (None, None)
        # An Auto class, or a pipeline, would load whatever code its config names.
        runs_other_code = re.search("^Auto(?!encoder)|Pipeline", str(class_name))
        is_stock = library in ("diffusers", "transformers") and not runs_other_code
        if not is_stock and part not in family.part_classes:
            raise _unusable(label, f"its {INDEX} names no {part} from diffusers or transformers")
        own = [name.removeprefix(f"{part}/") for name in names if name.rpartition("/")[0] == part]
        if "adapter_config.json" in own:  # transformers would load the base model that it names.
            raise _unusable(label, f"its {part} is an adapter; merge it into its base")
        needed = _needed_files(label, part, own, FULL_PRECISION_FIRST if part == "vae" else variants)
        files += [f"{part}/{name}" for name in needed]
    configs = {part: config(f"{part}/{config_file_of(part)}") for part in family.parts}
    for part, settings in configs.items():
        if any("_implementation" in key and "/" in str(value) for key, value in settings.items()):
            raise _unusable(label, f"the config of its {part} asks for code from the Hub, which is never run")
        if keys := [key for key in REDIRECTING_KEYS if settings.get(key)]:
            raise _unusable(label, f"the config of its {part} names other files with {keys[0]}")
    layout = Layout(family, index, configs, tuple(files), experts)
    if variant := family.unsupported_variant(index, configs):
        reason, fix = f"{label} is {variant}, which tunerd cannot train.", f"Use {' or '.join(family.published)}."
        raise refusal("FAMILY_UNSUPPORTED", reason, fix, field="model.path")
    try:
        layout.canvas  # noqa: B018
    except (KeyError, TypeError) as error:
        raise _unusable(label, f"the config of its {family.denoiser} or VAE lacks {error}") from error
    if "vae" not in configs and (channels := layout.denoiser.get("in_channels", 3)) != 3:
        reason = f"{label} has in_channels {channels}, and tunerd trains a model with no VAE only on RGB images."
        raise refusal("FAMILY_UNSUPPORTED", reason, "Use a model with 3 channels.", field="model.path")
    return layout


def require_own_shards(label: str, path_of: Callable[[str], Path], layout: Layout) -> None:
    """A loader opens any file that a shard index names, even a pickle or a file in another folder, so refuse those."""
    folders = {part: path_of(layout.config_name(part)).parent for part in layout.family.parts if part != "scheduler"}
    for part, path in ((part, path) for part, folder in folders.items() for path in folder.iterdir()):
        name = f"{part}/{path.name}"
        if f"{part}/{SINGLE_FILE}" in layout.files:
            continue
        if WEIGHTS_INDEX.fullmatch(without_variant(path.name)) and variant_in(name) == layout.variant_of(part):
            try:
                shards = {f"{part}/{shard}" for shard in json.loads(path.read_bytes())["weight_map"].values()}
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise _unusable(label, f"its {name} cannot be read ({error})") from error
            are_own = all(shard in layout.files and shard.endswith(".safetensors") for shard in shards)
            if name not in layout.files or not are_own:
                raise _unusable(label, f"its {name} names files other than the .safetensors shards beside it")


def is_weights(name: str) -> bool:
    """True for a weight file or a shard index."""
    plain = without_variant(name.rpartition("/")[2])
    return bool(WEIGHTS.fullmatch(plain) or WEIGHTS_INDEX.fullmatch(plain))


def _detect_family(label: str, index: Config) -> FamilyFacts:
    for family in FAMILIES.values():
        if family.pipeline == index.get("_class_name"):
            return family
    nearest = _nearest_family(index)
    reason = f"{label} is a {index.get('_class_name')}, which tunerd cannot train."
    fix = f"The nearest that it can is {nearest.pipeline}, such as {nearest.published[0]}."
    fix += f" Its families are: {', '.join(sorted(FAMILIES))}."
    raise refusal("FAMILY_UNSUPPORTED", reason, fix, field="model.path")


def _with_own_parts(family: FamilyFacts, index: Config, experts: str) -> FamilyFacts:
    """Adapts the family's parts to those that this pipeline has, and that this run trains."""

    def has(part: str) -> bool:
        return index.get(part) not in (None, [None, None])

    if family.last_encoder_is_optional and not has(family.text_encoders[-1]):
        family = replace(family, text_encoder_count=family.text_encoder_count - 1)
    denoiser = next((each.part for each in trained_experts(family, index, experts)), family.denoiser)
    others = (each.part for each in family.experts(index) if each.part != denoiser)
    return replace(
        family, denoiser=denoiser, other_parts=(*others, *family.other_parts, *filter(has, family.optional_parts))
    )


def _nearest_family(index: Config) -> FamilyFacts:
    """By the names of the pipelines' classes, which begin with the model's name and go on with the task."""
    name = str(index.get("_class_name"))[:200].removesuffix("Pipeline")

    def likeness(family: FamilyFacts) -> tuple[float, ...]:
        own = family.pipeline.removesuffix("Pipeline")
        return len(own) if name.startswith(own) else 0, difflib.SequenceMatcher(None, name, own).ratio()

    return max(FAMILIES.values(), key=likeness)


def _needed_files(label: str, part: str, names: list[str], variants: Variants) -> list[str]:
    """A part's configs and vocabulary, and one set of its weights."""
    settings = [
        name for name in names if name.endswith((".json", ".txt", ".model", ".jinja")) and ".index." not in name
    ]
    if not settings:
        raise _unusable(label, f"its {part} folder is missing or has no config")
    if part.startswith(("tokenizer", "processor", "image_processor", "scheduler")):
        return settings
    if SINGLE_FILE in names:
        return [*settings, SINGLE_FILE]
    for variant in variants:
        own = [name for name in names if variant_in(name) == variant]
        weights = {name: match for name in own if (match := WEIGHTS.fullmatch(without_variant(name)))}
        index = [name for name in own if WEIGHTS_INDEX.fullmatch(without_variant(name))]
        shards = [name for name, match in weights.items() if match["shards"]]
        if index and shards and len(shards) == int(weights[shards[0]]["shards"]):
            return [*settings, *index, *shards]
        if len(weights) > len(shards):
            return [*settings, *(name for name in weights if name not in shards)]
    raise _unusable(label, f"its {part} folder has no complete set of .safetensors weights (pickles are never loaded)")


def _unusable(label: str, why: str) -> ProblemError:
    fix = "Give a Hub id, or a whole pipeline's folder: the one with model_index.json and a subfolder for each part."
    return refusal("MODEL_INCOMPLETE", f"{label} is not a usable diffusers pipeline: {why}.", fix, field="model.path")
