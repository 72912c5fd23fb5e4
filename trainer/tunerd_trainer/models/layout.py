"""Describes a base model without reading its weights: its family, its configs and the names of its files."""

import math
import re
from dataclasses import astuple, dataclass

from tunerd_proto.dataset_files import reference_count
from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.buckets import Canvas, Size
from tunerd_trainer.models.family_facts import Config, Configs, Distilled, Expert, FamilyFacts, LatentSpec

INDEX = "model_index.json"
# Aliases for files from outside the pipeline: a single file in a part's folder, and LoRAs at the top level.
SINGLE_FILE = "single_file.safetensors"
# By the spec's key: the LoRA's weights, and PEFT's config if it has one.
LORA_FILES = {
    "lora.init": ("first_lora.safetensors", "first_lora.json"),
    "model.assistant_lora": ("assistant_lora.safetensors", "assistant_lora.json"),
}
LORA_ALIASES = tuple(name for names in LORA_FILES.values() for name in names)
VARIANT = re.compile(r"\.(fp16|bf16)(?=[.-])")


@dataclass(frozen=True)
class Layout:
    family: FamilyFacts
    index: Config
    configs: Configs
    files: tuple[str, ...]
    chosen_experts: str = ""  # The spec's `model.experts`. `family.denoiser` is the first expert that is trained.

    @property
    def experts(self) -> tuple[Expert, ...]:
        """Those that the run trains. Empty for a model with one denoiser."""
        return trained_experts(self.family, self.index, self.chosen_experts)

    @property
    def denoisers(self) -> tuple[str, ...]:
        """The parts that training steps run."""
        return tuple(each.part for each in self.experts) or (self.family.denoiser,)

    @property
    def idle_experts(self) -> tuple[str, ...]:
        """The parts that are not trained, but that generating needs."""
        return tuple(each.part for each in self.family.experts(self.index) if each not in self.experts)

    @property
    def image_encoder_parts(self) -> tuple[str, ...]:
        """The parts that embed an image-to-video model's first frame."""
        return tuple(part for part in ("image_encoder", "image_processor") if part in self.configs)

    @property
    def denoiser(self) -> Config:
        return self.configs[self.family.denoiser]

    @property
    def scheduler(self) -> Config:
        return self.configs.get("scheduler", {})

    @property
    def latents(self) -> LatentSpec:
        return self.family.latents(self.configs)

    @property
    def canvas(self) -> Canvas:
        _, factor, patch, native_side, max_side, time_factor = astuple(self.latents)
        return Canvas(patch * factor, native_side * factor, max_side and max_side * factor, time_factor)

    @property
    def token_side(self) -> int:
        """The side of a flow-matching denoiser's token, in latent pixels."""
        return (self.family.flow and self.family.flow.token_side) or self.latents.patch

    @property
    def embeds_guidance(self) -> bool:
        return bool(self.denoiser.get("guidance_embeds", self.family.embeds_guidance))

    def distilled(self, path: str) -> Distilled | None:
        """`path` is `model.path`. Its last part is all that marks some distilled models."""
        return self.family.distilled(path.rstrip("/").rpartition("/")[2].lower(), self.index, self.configs)

    def largest_references(self, spec: RunSpec) -> list[Size]:
        """The sizes of the references that take the most memory: as many as a sample can have, each a square."""
        datasets = (*spec.datasets, *spec.validation.datasets)
        lists = [[self.canvas.nearest(each.reference_resolution)] * reference_count(each) for each in datasets]
        return [Size(side, side) for side in max(lists, key=lambda sides: sum(side**2 for side in sides), default=[])]

    def edit_side(self, spec: RunSpec) -> int:
        """The `reference_resolution` of `validation.edits`."""
        return max((each.reference_resolution for each in spec.datasets), default=0) or self.canvas.native_side

    def largest_validation_references(self, spec: RunSpec) -> list[Size]:
        count = max((len(each.references) for each in spec.validation.edits), default=0)
        side = self.canvas.nearest(self.edit_side(spec))
        choices = ([Size(side, side)] * count, self.largest_references(spec))
        return max(choices, key=lambda sizes: sum(map(math.prod, sizes)))

    def is_in_single_file(self, part: str) -> bool:
        return f"{part}/{SINGLE_FILE}" in self.files

    def files_of(self, *parts: str) -> list[str]:
        return [name for name in self.files if name.partition("/")[0] in parts]

    def config_name(self, part: str) -> str:
        return f"{part}/{config_file_of(part)}"

    def variant_of(self, part: str) -> str | None:
        return next(filter(None, map(variant_in, self.files_of(part))), None)


def trained_experts(family: FamilyFacts, index: Config, chosen: str) -> tuple[Expert, ...]:
    """The one that `chosen` names, or else all."""
    experts = family.experts(index)
    return tuple(each for each in experts if each.name == chosen) or experts


def names_a_part(entry: object) -> bool:
    """In `model_index.json`, a part is a library and a class, or two nulls. Other entries are settings."""
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(each, str | None) for each in entry)


def without_variant(name: str) -> str:
    return VARIANT.sub("", name)


def config_file_of(part: str) -> str:
    if part == "image_processor":
        return "preprocessor_config.json"
    kind = "tokenizer" if part == "processor" else part.partition("_")[0]  # A processor contains a tokenizer.
    return f"{kind}_config.json" if kind in ("tokenizer", "scheduler") else "config.json"


def variant_in(name: str) -> str | None:
    match = VARIANT.search(name)
    return match[1] if match else None
