"""What is known of each family without torch, so that the daemon can check a spec."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Grid:
    """The latent sizes that a denoiser takes."""

    multiple: int
    native_side: int
    max_side: int | None = None


@dataclass(frozen=True)
class FamilyFacts:
    name: str
    implementation: str  # `module:class` of its `Family`.
    pipeline: str  # The diffusers class that `model_index.json` names.
    denoiser: str
    text_parts: tuple[str, ...]
    default_text_tokens: int | None  # None where no T5 is used.
    grid: Callable[[Config], Grid]  # From the denoiser's config.
    long_tokenizer: str = ""  # The one that `max_text_tokens` cuts. The others have a length of their own.
    lora_targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.denoiser, "vae", "scheduler", *self.text_parts)

    @property
    def text_encoders(self) -> tuple[str, ...]:
        return tuple(part for part in self.text_parts if part.startswith("text_encoder"))

    @property
    def tokenizers(self) -> tuple[str, ...]:
        return tuple(part for part in self.text_parts if part.startswith("tokenizer"))


def _sd3_grid(config: Config) -> Grid:
    patch = config["patch_size"]
    return Grid(patch, config["sample_size"], config["pos_embed_max_size"] * patch)


def _unet_grid(config: Config) -> Grid:
    return Grid(2 ** (len(config["block_out_channels"]) - 1), config["sample_size"])


TWO_ENCODERS = ("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")

FAMILIES = {
    facts.name: facts
    for facts in (
        FamilyFacts(
            name="sd3",
            implementation="tunerd_trainer.families.sd3:SD3",
            pipeline="StableDiffusion3Pipeline",
            denoiser="transformer",
            text_parts=(*TWO_ENCODERS, "text_encoder_3", "tokenizer_3"),
            default_text_tokens=256,
            grid=_sd3_grid,
            long_tokenizer="tokenizer_3",
        ),
        FamilyFacts(
            name="flux",
            implementation="tunerd_trainer.families.flux:Flux",
            pipeline="FluxPipeline",
            denoiser="transformer",
            text_parts=TWO_ENCODERS,
            default_text_tokens=512,
            grid=lambda config: Grid(multiple=2, native_side=128),
            long_tokenizer="tokenizer_2",
        ),
        FamilyFacts(
            name="sdxl",
            implementation="tunerd_trainer.families.sdxl:SDXL",
            pipeline="StableDiffusionXLPipeline",
            denoiser="unet",
            text_parts=TWO_ENCODERS,
            default_text_tokens=None,
            grid=_unet_grid,
        ),
    )
}
