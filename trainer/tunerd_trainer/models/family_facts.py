"""Static facts about each model family. Reading them needs no torch, so the daemon can check a spec with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]
Configs = Mapping[str, Config]  # By the name of the pipeline's part.
Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class LatentSpec:
    """The latents that a denoiser takes. All sides are counted in latent pixels."""

    channels: int
    factor: int  # How many times the VAE shrinks each side of an image.
    patch: int  # Each side is a multiple of this: a transformer's patch size, or a UNet's total downsampling.
    native_side: int
    max_side: int | None = None


def vae_latents(configs: Configs, patch: int, native_side: int, max_side: int | None = None) -> LatentSpec:
    """For a family whose VAE is an `AutoencoderKL`."""
    return LatentSpec(configs["vae"]["latent_channels"], downsampling(configs["vae"]), patch, native_side, max_side)


def downsampling(config: Config) -> int:
    """The total downsampling of a UNet or a VAE, in which every block but the last halves each side."""
    return int(2 ** (len(config["block_out_channels"]) - 1))


@dataclass(frozen=True)
class Flow:
    """A flow-matching family's conventions. By default, they are Stable Diffusion 3's."""

    shift: Callable[[int, int], float] | None = None  # From the latents' height and width. None: the scheduler's.
    predicts_clean_minus_noise: bool = False
    uniform_share: float = 0  # The share of default timesteps that is sampled uniformly instead of logit-normally.


@dataclass(frozen=True)
class SingleFile:
    """How a family's checkpoints look under their original names."""

    marker: str  # A key of the denoiser that no later family in `FAMILIES` has.
    text_prefixes: Mapping[str, str]  # By part.
    base: Callable[[Shapes], str]  # The published pipeline with such a denoiser; empty if the shapes do not tell.


@dataclass(frozen=True)
class WebUIs:
    """How ComfyUI and similar programs load a family's adapters. All of them read kohya's keys."""

    # From the denoiser's config: `modelspec.architecture`, and kohya's `ss_base_model_version`.
    tags: Callable[[Config], tuple[str, str]]
    reads_diffusers_keys: bool  # ComfyUI loads a LoRA with diffusers' keys. If not, the export uses kohya's.
    unconverted_layers: tuple[str, ...] = ()  # Prefixes of the layers whose kohya keys diffusers cannot read.
    in_automatic1111: bool = False  # AUTOMATIC1111 and Forge load the family's LoRAs too.


@dataclass(frozen=True)
class Usage:
    """How a family's example code on the model card differs from the default."""

    library: str = "diffusers"
    pipeline: str = ""  # A class to use in place of the family's own.
    scheduler: str = ""  # The scheduler class that `pipeline` needs.
    needs_fp32: bool = False  # The pipeline hands its result to NumPy, which has no bfloat16.
    switched_off: tuple[str, ...] = ()  # Options of the pipeline's call that tunerd trains and validates without.


@dataclass(frozen=True)
class FamilyFacts:
    name: str
    implementation: str  # `module:class` of its `Family`, within the `families` package.
    pipeline: str  # The class that `model_index.json` names.
    denoiser: str
    text_encoder_count: int  # Named `text_encoder`, `text_encoder_2` and so on, each with a tokenizer.
    latents: Callable[[Configs], LatentSpec]
    # The attribute names of the denoiser's `ModuleList`s of repeated blocks. Only transformer blocks are compiled.
    transformer_blocks: tuple[str, ...] = ()
    resnet_blocks: tuple[str, ...] = ()
    other_parts: tuple[str, ...] = ("vae", "scheduler")  # A family without a VAE trains on pixels.
    denoiser_class: str = ""  # `module:class`, to be used whatever `model_index.json` says.
    default_text_tokens: int | None = None  # None where no T5 is used.
    text_encoding_version: int = 1  # Increase it when the output of `encode_text` changes, to invalidate the cache.
    long_tokenizer: str = ""  # The tokenizer that `max_text_tokens` applies to. The others have a fixed length.
    flow: Flow | None = None  # None for a model that is trained by diffusion.
    lora_targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")
    takes_negative_prompt: bool = True
    rescales_guidance: bool = False
    controlnet_pipeline: str = ""
    single_file: SingleFile | None = None
    web_uis: WebUIs | None = None
    has_one_size: bool = False  # Its pipeline generates only squares of the native side.
    usage: Usage = Usage()

    @property
    def blocks(self) -> tuple[str, ...]:
        return (*self.transformer_blocks, *self.resnet_blocks)

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles of the images that a sample can have besides the target."""
        return ("control",) if self.controlnet_pipeline else ()

    @property
    def takes_text(self) -> bool:
        return self.text_encoder_count > 0

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.denoiser, *self.other_parts, *self.text_parts)

    @property
    def text_parts(self) -> tuple[str, ...]:
        suffixes = ("", "_2", "_3")[: self.text_encoder_count]
        return tuple(kind + suffix for suffix in suffixes for kind in ("text_encoder", "tokenizer"))

    @property
    def text_encoders(self) -> tuple[str, ...]:
        return self.text_parts[::2]

    @property
    def tokenizers(self) -> tuple[str, ...]:
        return self.text_parts[1::2]


CLIP_L, CLIP_G, T5 = (f"text_encoders.{name}.transformer." for name in ("clip_l", "clip_g", "t5xxl"))
