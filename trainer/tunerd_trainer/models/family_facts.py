"""Static facts about each model family. Reading them needs no torch, so the daemon can check a spec with them."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunerd_trainer.core.buckets import Canvas, Size

Config = Mapping[str, Any]
Configs = Mapping[str, Config]  # By the name of the pipeline's part.
Shapes = Mapping[str, Sequence[int]]

# LoRA targets: the attention layers of the image tokens, and of the text tokens where a block has both streams.
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
TEXT_ATTENTION = ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
# The layers into which diffusers splits an original's fused attention layer.
QKV, TEXT_QKV = (tuple(f"attn.{name}" for name in names[:3]) for names in (ATTENTION, TEXT_ATTENTION))

Replacement = str | Callable[[re.Match[str]], str]


@dataclass(frozen=True)
class LatentSpec:
    """The latents that a denoiser takes. All sides are counted in latent pixels."""

    channels: int
    factor: int  # How many times the VAE shrinks each side of an image.
    patch: int  # Each side is a multiple of this: a transformer's patch size, or a UNet's total downsampling.
    native_side: int
    max_side: int | None = None
    time_factor: int = 1  # After a clip's first frame, this many frames make one latent frame.

    def frames(self, pixel_frames: int) -> int:
        return (pixel_frames - 1) // self.time_factor + 1


def vae_latents(configs: Configs, patch: int, native_side: int, max_side: int | None = None) -> LatentSpec:
    """For a family whose VAE is an `AutoencoderKL`."""
    return LatentSpec(configs["vae"]["latent_channels"], downsampling(configs["vae"]), patch, native_side, max_side)


def qwen_vae_latents(configs: Configs, patch: int, native_side: int) -> LatentSpec:
    """For a family with one of Qwen-Image's VAEs."""
    return LatentSpec(configs["vae"]["z_dim"], 2 ** len(configs["vae"]["temperal_downsample"]), patch, native_side)


def downsampling(config: Config) -> int:
    """The total downsampling of a UNet or a VAE, in which every block but the last halves each side."""
    return int(2 ** (len(config["block_out_channels"]) - 1))


@dataclass(frozen=True)
class Flow:
    """A flow-matching family's conventions. By default, they are Stable Diffusion 3's."""

    shift: Callable[[int, int], float] | None = None  # From the latents' height and width. None: the scheduler's.
    token_side: int | None = None  # A token's side in latent pixels, if it is not `LatentSpec.patch`.
    predicts_clean_minus_noise: bool = False
    uniform_share: float = 0  # The share of default timesteps that is sampled uniformly instead of logit-normally.


def scaled_to_area(source: Size, side: int, canvas: Canvas) -> Size:
    """The size with the aspect ratio of `source` that has about `side` squared pixels."""
    scale = side / math.sqrt(source.width * source.height)
    return Size(canvas.nearest(source.width * scale), canvas.nearest(source.height * scale))


@dataclass(frozen=True)
class References:
    """How an edit model takes reference images."""

    max_count: int = 10
    are_required: bool = False  # Its pipeline cannot generate from text alone.
    reach_text_encoder: bool = False  # A caption's embedding then depends on its sample's references.
    size: Callable[[Size, int, Canvas], Size] = scaled_to_area  # From the file's size and `reference_resolution`.


@dataclass(frozen=True)
class Video:
    """How a video model takes clips. Its latents have a frame axis, and a still is a clip of one frame."""

    fps: Callable[[Config], float]  # The frame rate that it was trained at, from `model_index.json`.
    starts_from_image: bool = False  # It is given each clip's first frame.


@dataclass(frozen=True)
class Expert:
    """One of two denoisers that share the sampling steps between them."""

    name: str  # As in `model.experts`.
    part: str
    low: float  # It serves the times from `low` to `high`, where 1 is pure noise.
    high: float


@dataclass(frozen=True)
class Distilled:
    """A model that was distilled to generate in a few steps. Plain training undoes that."""

    base: str  # The Hub id of the undistilled model, to train instead.
    assistant_lora: str = ""  # A published LoRA with which the distilled model itself can be trained.
    inference_steps: int | None = None  # This and `guidance` replace the defaults for validation.
    guidance: float | None = None


@dataclass(frozen=True)
class SingleFile:
    """How a family's single-file checkpoints look. Families with the same denoiser share one of these."""

    # Keys of the denoiser, under its original and under diffusers' names, that no later family in `FAMILIES` has.
    markers: tuple[str, ...]
    # The published pipeline with such a denoiser; empty if the shapes do not tell.
    base: Callable[[Shapes], str] = lambda shapes: ""
    text_prefixes: Mapping[str, str] = field(default_factory=dict)  # For each text encoder that can be read.
    reads_vae: bool = True  # diffusers can convert the original names of the family's VAE.
    unused_keys: tuple[str, ...] = ()  # Weights that published files have, and the denoiser lacks.


@dataclass(frozen=True)
class OriginalNames:
    """How the layer names of a model's original code, which many LoRA files have, become diffusers' names."""

    # Applied in turn, as by `re.sub`. In a pattern, `.` is no wildcard: it is a dot, or the `_` of kohya's keys.
    # Several replacements split a fused layer's rows among those layers.
    rules: Mapping[str, Replacement | tuple[str, ...]] = field(default_factory=dict)
    swapped: tuple[str, ...] = ()  # The layers that give a shift and then a scale, where diffusers has the reverse.


@dataclass(frozen=True)
class ExportNames:
    """For a denoiser whose layers ComfyUI knows only by the names of the model's original code."""

    rules: Mapping[str, str]  # From diffusers' names, applied in turn by `re.sub`.
    diffusers_converts: Callable[[Collection[str]], bool]  # Whether diffusers reads a file with just these layers.


@dataclass(frozen=True)
class WebUIs:
    """How ComfyUI and similar programs load a family's adapters."""

    # From the denoiser's config: `modelspec.architecture`, and kohya's `ss_base_model_version`.
    tags: Callable[[Config], tuple[str, str]]
    reads_diffusers_keys: bool  # ComfyUI loads a LoRA with diffusers' keys. If not, the export uses kohya's.
    reads_kohya_keys: bool = True  # ComfyUI knows the denoiser's layers by the names that kohya's keys give them.
    unconverted_layers: tuple[str, ...] = ()  # Prefixes of the layers whose kohya keys diffusers cannot read.
    export_names: ExportNames | None = None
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
    published: tuple[str, ...]  # Hub ids of the family's models, to suggest to the user.
    denoiser: str
    text_encoder_count: int  # Named `text_encoder`, `text_encoder_2` and so on, each with a tokenizer.
    latents: Callable[[Configs], LatentSpec]
    # The attribute names of the denoiser's `ModuleList`s of repeated blocks. Only transformer blocks are compiled.
    transformer_blocks: tuple[str, ...] = ()
    resnet_blocks: tuple[str, ...] = ()
    other_parts: tuple[str, ...] = ("vae", "scheduler")  # A family without a VAE trains on pixels.
    optional_parts: tuple[str, ...] = ()  # These join `other_parts` in a pipeline that has them.
    # `module:class` for the parts that are loaded as that class, whatever `model_index.json` says.
    part_classes: Mapping[str, str] = field(default_factory=dict)
    clip_count: int = 0  # How many of the text encoders, from the first, are CLIP models. Only those can be trained.
    default_clip_skip: int | None = None  # None if the denoiser does not get CLIP's hidden states.
    tokenizer: str = "tokenizer"  # The part that prepares the first text encoder's input.
    last_encoder_is_optional: bool = False  # A pipeline may have been saved without it.
    default_text_tokens: int | None = None  # None where every text encoder is a CLIP.
    pads_text: bool = True  # If not, a caption is encoded and cached at its own length.
    # Captions share a microbatch if this gives the same for their lengths in tokens.
    text_length_class: Callable[[int], int] = lambda tokens: tokens
    text_encoding_version: int = 1  # Increase it when the output of `encode_text` changes, to invalidate the cache.
    long_tokenizer: str = ""  # The tokenizer that `max_text_tokens` applies to. The others have a fixed length.
    flow: Flow | None = None  # None for a model that is trained by diffusion.
    embeds_guidance: bool = False  # The default of the denoiser's `guidance_embeds`, which a config may leave out.
    references: References | None = None
    video: Video | None = None
    experts: Callable[[Config], tuple[Expert, ...]] = lambda index: ()  # From `model_index.json`. Noisiest first.
    # From `model_index.json` and the configs: what kind of model this is, if it is a variant that cannot be trained.
    unsupported_variant: Callable[[Config, Configs], str] = lambda index, configs: ""
    # From the last part of `model.path` in lower case, `model_index.json` and the parts' configs.
    distilled: Callable[[str, Config, Configs], Distilled | None] = lambda name, index, configs: None
    lora_targets: tuple[str, ...] = ATTENTION
    takes_negative_prompt: bool = True
    rescales_guidance: bool = False
    controlnet_pipeline: str = ""
    single_file: SingleFile | None = None
    original_names: Callable[[Config], OriginalNames] = lambda config: OriginalNames()  # From the denoiser's config.
    web_uis: WebUIs | None = None
    has_one_size: bool = False  # Its pipeline generates only squares of the native side.
    usage: Usage = Usage()

    @property
    def blocks(self) -> tuple[str, ...]:
        return (*self.transformer_blocks, *self.resnet_blocks)

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles of the images that a method can train on besides the target."""
        return ("control",) if self.controlnet_pipeline else ()

    @property
    def starts_from_image(self) -> bool:
        return bool(self.video and self.video.starts_from_image)

    @property
    def takes_text(self) -> bool:
        return self.text_encoder_count > 0

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.denoiser, *self.other_parts, *self.text_parts)

    @property
    def text_parts(self) -> tuple[str, ...]:
        suffixes = ("", "_2", "_3")[: self.text_encoder_count]
        return tuple(kind + suffix for suffix in suffixes for kind in ("text_encoder", self.tokenizer))

    @property
    def text_encoders(self) -> tuple[str, ...]:
        return self.text_parts[::2]

    @property
    def clip_encoders(self) -> tuple[str, ...]:
        return self.text_encoders[: self.clip_count]

    @property
    def tokenizers(self) -> tuple[str, ...]:
        return self.text_parts[1::2]


CLIP_L, CLIP_G, T5 = (f"text_encoders.{name}.transformer." for name in ("clip_l", "clip_g", "t5xxl"))
