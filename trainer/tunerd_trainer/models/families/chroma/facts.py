from tunerd_trainer.models.families.flux.facts import MLPS, PATCH
from tunerd_trainer.models.families.flux.names import FLUX_NAMES
from tunerd_trainer.models.family_facts import (
    ATTENTION,
    TEXT_ATTENTION,
    Distilled,
    FamilyFacts,
    Flow,
    SingleFile,
    WebUIs,
    vae_latents,
)

HD = "lodestones/Chroma1-HD"

FACTS = FamilyFacts(
    name="chroma",
    implementation="chroma.model:Chroma",
    pipeline="ChromaPipeline",
    published=(HD,),
    denoiser="transformer",
    text_encoder_count=1,
    latents=lambda configs: vae_latents(configs, PATCH, native_side=128),
    transformer_blocks=("transformer_blocks", "single_transformer_blocks"),
    default_text_tokens=512,
    pads_text=False,
    long_tokenizer="tokenizer",
    flow=Flow(),
    distilled=lambda name, index, configs: Distilled(HD) if "flash" in name else None,
    lora_targets=(*ATTENTION, *TEXT_ATTENTION, *MLPS),
    single_file=SingleFile(("distilled_guidance_layer.in_proj.bias",), lambda shapes: HD),
    original_names=lambda config: FLUX_NAMES,
    web_uis=WebUIs(lambda config: ("chroma", "chroma"), reads_diffusers_keys=True),
)
