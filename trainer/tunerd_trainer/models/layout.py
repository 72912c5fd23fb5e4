"""Describes a base model without reading its weights: its family, its configs and the names of its files."""

import re
from dataclasses import astuple, dataclass

from tunerd_trainer.core.buckets import Canvas
from tunerd_trainer.models.family_facts import Config, Configs, FamilyFacts, LatentSpec

INDEX = "model_index.json"
# Aliases for files from outside the pipeline: a single file in a part's folder, and `lora.init` at the top level.
SINGLE_FILE = "single_file.safetensors"
INIT_LORA, INIT_LORA_CONFIG = INIT_LORA_FILES = ("first_lora.safetensors", "first_lora.json")
TEXT_PREFIXES = ("text_encoder", "lora_te")  # The text encoders' keys in a LoRA file begin with these.
VARIANT = re.compile(r"\.(fp16|bf16)(?=[.-])")


@dataclass(frozen=True)
class Layout:
    family: FamilyFacts
    index: Config
    configs: Configs
    files: tuple[str, ...]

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
        _, factor, patch, native_side, max_side = astuple(self.latents)
        return Canvas(patch * factor, native_side * factor, max_side and max_side * factor)

    def files_of(self, *parts: str) -> list[str]:
        return [name for name in self.files if name.partition("/")[0] in parts]

    def config_name(self, part: str) -> str:
        return f"{part}/{config_file_of(part)}"

    def variant_of(self, part: str) -> str | None:
        return next(filter(None, map(variant_in, self.files_of(part))), None)


def without_variant(name: str) -> str:
    return VARIANT.sub("", name)


def config_file_of(part: str) -> str:
    kind = part.partition("_")[0]
    return f"{kind}_config.json" if kind in ("tokenizer", "scheduler") else "config.json"


def variant_in(name: str) -> str | None:
    match = VARIANT.search(name)
    return match[1] if match else None
