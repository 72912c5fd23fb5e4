import math

from tunerd_trainer.models.family_facts import Configs, FamilyFacts, Flow, LatentSpec, Usage, vae_latents


def _latents(configs: Configs) -> LatentSpec:
    patch = configs["dit_model"]["patch_size"]
    return vae_latents(configs, patch, native_side=128, max_side=512 * patch)


def shift_for(height: int, width: int) -> float:
    return 2 * math.sqrt(height * width / 4096)


FACTS = FamilyFacts(
    name="f-lite",
    implementation="f_lite.model:FLite",
    pipeline="FLitePipeline",
    published=("Freepik/F-Lite",),
    denoiser="dit_model",
    text_encoder_count=1,
    latents=_latents,
    transformer_blocks=("blocks",),
    other_parts=("vae",),
    part_classes={"dit_model": f"{__package__}.denoiser:DiT"},
    default_text_tokens=512,
    long_tokenizer="tokenizer",
    flow=Flow(shift_for, predicts_clean_minus_noise=True, uniform_share=0.1),
    lora_targets=("qkv", "q", "context_kv", "proj"),
    usage=Usage(library="f_lite"),
)
