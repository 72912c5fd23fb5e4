"""What is known of each family without torch, so that the daemon can check a spec."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Grid:
    """The latent sizes that a denoiser takes."""

    multiple: int
    native_side: int
    max_side: int | None = None


@dataclass(frozen=True)
class SingleFile:
    """How a family's checkpoints look under their original names."""

    marker: str  # A key of the denoiser that no later family in the catalog has.
    text_prefixes: Mapping[str, str]  # By part.
    base: Callable[[Shapes], str]  # The published pipeline with such a denoiser; empty if that cannot be told.


@dataclass(frozen=True)
class WebUIs:
    """How ComfyUI and its like take a family's adapters. All of them read kohya's keys."""

    # From the denoiser's config: `modelspec.architecture`, and kohya's `ss_base_model_version`.
    tags: Callable[[Config], tuple[str, str]]
    reads_diffusers_keys: bool  # Of a LoRA. If ComfyUI does not, diffusers reads kohya's,
    unconverted_layers: tuple[str, ...] = ()  # except for the layers that begin with these.
    lora_programs: str = "ComfyUI"


@dataclass(frozen=True)
class Usage:
    """Where the code that generates an image, on a model card, differs from that for most families."""

    library: str = "diffusers"
    pipeline: str = ""  # A class to use in place of the family's own,
    scheduler: str = ""  # and the scheduler that it needs.
    needs_fp32: bool = False  # The pipeline hands its result to NumPy, which has no bfloat16.
    switched_off: tuple[str, ...] = ()  # Options of the pipeline's call that tunerd trains and validates without.


@dataclass(frozen=True)
class FamilyFacts:
    name: str
    implementation: str  # `module:class` of its `Family`.
    pipeline: str  # The class that `model_index.json` names.
    denoiser: str
    text_parts: tuple[str, ...]
    grid: Callable[[Config], Grid]  # From the denoiser's config.
    other_parts: tuple[str, ...] = ("vae", "scheduler")  # Without a VAE, it trains on pixels.
    denoiser_class: str = ""  # `module:class`, to be used whatever `model_index.json` says.
    default_text_tokens: int | None = None  # None where no T5 is used.
    text_encoding_version: int = 1  # Raise it when `encode_text` gives other tensors, so that the cache is not used.
    long_tokenizer: str = ""  # The one that `max_text_tokens` cuts. The others have a length of their own.
    is_flow: bool = False  # Flow matching, not diffusion.
    lora_targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")
    takes_negative_prompt: bool = True
    rescales_guidance: bool = False
    compiles: bool = True  # It has transformer blocks, which are alike enough to share a few graphs.
    controlnet_pipeline: str = ""
    single_file: SingleFile | None = None
    web_uis: WebUIs | None = None
    has_one_size: bool = False  # Its pipeline generates only squares of the native side.
    usage: Usage = Usage()

    @property
    def takes_text(self) -> bool:
        return bool(self.text_parts)

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.denoiser, *self.other_parts, *self.text_parts)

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


def _ddpm_grid(config: Config) -> Grid:
    size = config["sample_size"]  # A side, or a height and a width.
    return _unet_grid({**config, "sample_size": size if isinstance(size, int) else max(size)})


def _sd3_base(shapes: Shapes) -> str:
    if "joint_blocks.37.x_block.attn.qkv.weight" in shapes:
        return "stabilityai/stable-diffusion-3.5-large"
    is_medium = "joint_blocks.0.x_block.attn2.qkv.weight" in shapes
    return "stabilityai/stable-diffusion-" + ("3.5-medium" if is_medium else "3-medium-diffusers")


def _flux_base(shapes: Shapes) -> str:
    return "black-forest-labs/FLUX.1-" + ("dev" if "guidance_in.in_layer.weight" in shapes else "schnell")


def _sd_base(shapes: Shapes) -> str:
    """Some SD 2 models predict v and some the noise, and their weights do not say which."""
    text_width = shapes.get("middle_block.1.transformer_blocks.0.attn2.to_k.weight", [0])[-1]
    return "stable-diffusion-v1-5/stable-diffusion-v1-5" if text_width == 768 else ""


def _sd_tags(config: Config) -> tuple[str, str]:
    if config.get("cross_attention_dim") != 1024:
        return "stable-diffusion-v1", "sd_v1"
    if config["sample_size"] == 96:
        return "stable-diffusion-v2-768-v", "sd_v2_v"
    return "stable-diffusion-v2-512", "sd_v2"


def _flux_tags(config: Config) -> tuple[str, str]:
    return "flux-1-dev" if config.get("guidance_embeds") else "flux-1-schnell", "flux1"


WITH_AUTOMATIC1111 = "ComfyUI, Forge or AUTOMATIC1111"
ONE_ENCODER = ("text_encoder", "tokenizer")
TWO_ENCODERS = (*ONE_ENCODER, "text_encoder_2", "tokenizer_2")
CLIP_L, CLIP_G, T5 = (f"text_encoders.{name}.transformer." for name in ("clip_l", "clip_g", "t5xxl"))

FAMILIES = {
    facts.name: facts
    for facts in (
        FamilyFacts(
            name="sd3",
            implementation="tunerd_trainer.families.sd3:SD3",
            pipeline="StableDiffusion3Pipeline",
            denoiser="transformer",
            text_parts=(*TWO_ENCODERS, "text_encoder_3", "tokenizer_3"),
            grid=_sd3_grid,
            default_text_tokens=256,
            long_tokenizer="tokenizer_3",
            is_flow=True,
            single_file=SingleFile(
                "joint_blocks.0.x_block.attn.qkv.weight",
                {"text_encoder": CLIP_L, "text_encoder_2": CLIP_G, "text_encoder_3": T5},
                _sd3_base,
            ),
            web_uis=WebUIs(lambda config: ("stable-diffusion-3", "sd3"), reads_diffusers_keys=True),
        ),
        FamilyFacts(
            name="flux",
            implementation="tunerd_trainer.families.flux:Flux",
            pipeline="FluxPipeline",
            denoiser="transformer",
            text_parts=TWO_ENCODERS,
            grid=lambda config: Grid(multiple=2, native_side=128),
            default_text_tokens=512,
            long_tokenizer="tokenizer_2",
            is_flow=True,
            takes_negative_prompt=False,
            single_file=SingleFile(
                "double_blocks.0.img_mod.lin.weight", {"text_encoder": CLIP_L, "text_encoder_2": T5}, _flux_base
            ),
            web_uis=WebUIs(_flux_tags, reads_diffusers_keys=True),
        ),
        FamilyFacts(
            name="sdxl",
            implementation="tunerd_trainer.families.sdxl:SDXL",
            pipeline="StableDiffusionXLPipeline",
            denoiser="unet",
            text_parts=TWO_ENCODERS,
            grid=_unet_grid,
            rescales_guidance=True,
            controlnet_pipeline="StableDiffusionXLControlNetPipeline",
            single_file=SingleFile(
                "label_emb.0.0.weight",
                {"text_encoder": "conditioner.embedders.0.", "text_encoder_2": "conditioner.embedders.1."},
                lambda shapes: "stabilityai/stable-diffusion-xl-base-1.0",
            ),
            web_uis=WebUIs(
                lambda config: ("stable-diffusion-xl-v1-base", "sdxl_base_v1-0"),
                reads_diffusers_keys=False,
                unconverted_layers=("add_embedding.",),
                lora_programs=WITH_AUTOMATIC1111,
            ),
        ),
        FamilyFacts(
            name="sd",
            implementation="tunerd_trainer.families.sd:SD",
            pipeline="StableDiffusionPipeline",
            denoiser="unet",
            text_parts=ONE_ENCODER,
            grid=_unet_grid,
            rescales_guidance=True,
            controlnet_pipeline="StableDiffusionControlNetPipeline",
            single_file=SingleFile("input_blocks.0.0.weight", {"text_encoder": "cond_stage_model."}, _sd_base),
            web_uis=WebUIs(_sd_tags, reads_diffusers_keys=False, lora_programs=WITH_AUTOMATIC1111),
        ),
        FamilyFacts(
            name="pixart-sigma",
            implementation="tunerd_trainer.families.pixart_sigma:PixArtSigma",
            pipeline="PixArtSigmaPipeline",
            denoiser="transformer",
            text_parts=ONE_ENCODER,
            grid=lambda config: Grid(config["patch_size"], config["sample_size"]),
            denoiser_class="diffusers:PixArtTransformer2DModel",  # The published index names its forerunner.
            default_text_tokens=300,
            long_tokenizer="tokenizer",
            usage=Usage(switched_off=("clean_caption", "use_resolution_binning")),
        ),
        FamilyFacts(
            name="f-lite",
            implementation="tunerd_trainer.families.f_lite:FLite",
            pipeline="FLitePipeline",
            denoiser="dit_model",
            text_parts=ONE_ENCODER,
            grid=lambda config: Grid(config["patch_size"], 128, 512 * config["patch_size"]),
            other_parts=("vae",),
            denoiser_class="tunerd_trainer.families.f_lite_denoiser:DiT",
            default_text_tokens=512,
            long_tokenizer="tokenizer",
            is_flow=True,
            lora_targets=("qkv", "q", "context_kv", "proj"),
            usage=Usage(library="f_lite"),
        ),
        FamilyFacts(
            name="deepfloyd-if",
            implementation="tunerd_trainer.families.deepfloyd_if:DeepFloydIF",
            pipeline="IFPipeline",
            denoiser="unet",
            text_parts=ONE_ENCODER,
            grid=_unet_grid,
            other_parts=("scheduler",),
            default_text_tokens=77,
            long_tokenizer="tokenizer",
            lora_targets=("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj"),
            compiles=False,
            usage=Usage(switched_off=("clean_caption",)),
        ),
        FamilyFacts(
            name="ddpm",
            implementation="tunerd_trainer.families.ddpm:DDPM",
            pipeline="DDPMPipeline",
            denoiser="unet",
            text_parts=(),
            grid=_ddpm_grid,
            other_parts=("scheduler",),
            lora_targets=("to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2"),  # Few of its blocks have attention.
            compiles=False,
            has_one_size=True,
            usage=Usage(pipeline="DDIMPipeline", scheduler="DDIMScheduler", needs_fp32=True),
        ),
    )
}
