from tunerd_trainer.models.families.wan.names import EXPORT_NAMES, WAN_NAMES
from tunerd_trainer.models.family_facts import (
    ATTENTION,
    Config,
    Configs,
    Expert,
    FamilyFacts,
    Flow,
    LatentSpec,
    Shapes,
    SingleFile,
    Video,
    WebUIs,
)

PATCH, TEXT_TOKENS, TIME_FACTOR = 2, 512, 4
SMALL, TI2V = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
# By the width and the input channels. The models of 14B weights cannot be told apart.
BASES = {(1536, 16): SMALL, (3072, 48): TI2V}


def _latents(configs: Configs) -> LatentSpec:
    """The native sides have the areas of 832 x 480 and, for TI2V-5B with its factor of 16, 1280 x 704."""
    factor = configs["vae"].get("scale_factor_spatial") or 8
    max_side = configs["transformer"].get("rope_max_seq_len", 1024) * PATCH
    return LatentSpec(configs["vae"]["z_dim"], factor, PATCH, 60 if factor == 16 else 80, max_side, TIME_FACTOR)


def _experts(index: Config) -> tuple[Expert, ...]:
    if not isinstance(boundary := index.get("boundary_ratio"), float):
        return ()
    return Expert("high-noise", "transformer", boundary, 1), Expert("low-noise", "transformer_2", 0, boundary)


def _base(shapes: Shapes) -> str:
    width, channels, *_ = shapes.get("patch_embedding.weight", (0, 0))
    return BASES.get((width, channels), "")


def frame_rate(index: Config) -> float:
    return 24 if index.get("expand_timesteps") else 16  # Only TI2V-5B has that setting.


FACTS = FamilyFacts(
    name="wan",
    implementation="wan.model:Wan",
    pipeline="WanPipeline",
    published=("Wan-AI/Wan2.2-T2V-A14B-Diffusers", "Wan-AI/Wan2.1-T2V-14B-Diffusers", SMALL, TI2V),
    denoiser="transformer",
    text_encoder_count=1,
    latents=_latents,
    transformer_blocks=("blocks",),
    default_text_tokens=TEXT_TOKENS,
    pads_text=False,
    text_length_class=lambda tokens: 0,
    long_tokenizer="tokenizer",
    flow=Flow(),
    video=Video(frame_rate),
    experts=_experts,
    lora_targets=(*ATTENTION, "ffn.net.0.proj", "ffn.net.2"),
    single_file=SingleFile(("head.modulation", "condition_embedder.time_proj.weight"), _base, reads_vae=False),
    original_names=lambda config: WAN_NAMES,
    web_uis=WebUIs(lambda config: ("wan", "wan"), reads_diffusers_keys=False, export_names=EXPORT_NAMES),
)
