from tunerd_trainer.models import family_facts
from tunerd_trainer.models.families.flux.names import FLUX_NAMES
from tunerd_trainer.models.family_facts import (
    ATTENTION,
    TEXT_ATTENTION,
    Config,
    Distilled,
    FamilyFacts,
    Flow,
    Shapes,
    SingleFile,
    WebUIs,
    vae_latents,
)

PATCH = 2
DEV = "black-forest-labs/FLUX.1-dev"
MLPS = ("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2", "proj_mlp", "proj_out")
MODULATIONS = ("norm1.linear", "norm1_context.linear", "norm.linear")


def _flux_base(shapes: Shapes) -> str:
    return DEV if any("guidance_" in key for key in shapes) else "black-forest-labs/FLUX.1-schnell"


def _flux_tags(config: Config) -> tuple[str, str]:
    return "flux-1-dev" if config.get("guidance_embeds") else "flux-1-schnell", "flux1"


FACTS = FamilyFacts(
    name="flux",
    implementation="flux.model:Flux",
    pipeline="FluxPipeline",
    published=(DEV,),
    denoiser="transformer",
    text_encoder_count=2,
    clip_count=1,
    latents=lambda configs: vae_latents(configs, PATCH, native_side=128),
    transformer_blocks=("transformer_blocks", "single_transformer_blocks"),
    default_text_tokens=512,
    long_tokenizer="tokenizer_2",
    flow=Flow(),
    distilled=lambda name, index, configs: Distilled(DEV) if "schnell" in name else None,
    lora_targets=(*ATTENTION, *TEXT_ATTENTION, *MLPS, *MODULATIONS),
    takes_negative_prompt=False,
    single_file=SingleFile(
        ("double_blocks.0.img_mod.lin.weight", "single_transformer_blocks.0.norm.linear.weight"),
        _flux_base,
        {"text_encoder": family_facts.CLIP_L, "text_encoder_2": family_facts.T5},
    ),
    original_names=lambda config: FLUX_NAMES,
    web_uis=WebUIs(_flux_tags, reads_diffusers_keys=True),
)
