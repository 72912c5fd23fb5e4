from tunerd_trainer.models import family_facts
from tunerd_trainer.models.family_facts import (
    Configs,
    FamilyFacts,
    Flow,
    LatentSpec,
    Shapes,
    SingleFile,
    WebUIs,
    vae_latents,
)


def _latents(configs: Configs) -> LatentSpec:
    config = configs["transformer"]
    patch = config["patch_size"]
    return vae_latents(configs, patch, config["sample_size"], config["pos_embed_max_size"] * patch)


def _sd3_base(shapes: Shapes) -> str:
    if "joint_blocks.37.x_block.attn.qkv.weight" in shapes:
        return "stabilityai/stable-diffusion-3.5-large"
    is_medium = "joint_blocks.0.x_block.attn2.qkv.weight" in shapes
    return "stabilityai/stable-diffusion-" + ("3.5-medium" if is_medium else "3-medium-diffusers")


FACTS = FamilyFacts(
    name="sd3",
    implementation="sd3.model:SD3",
    pipeline="StableDiffusion3Pipeline",
    denoiser="transformer",
    text_encoder_count=3,
    latents=_latents,
    transformer_blocks=("transformer_blocks",),
    default_text_tokens=256,
    long_tokenizer="tokenizer_3",
    flow=Flow(),
    single_file=SingleFile(
        "joint_blocks.0.x_block.attn.qkv.weight",
        {"text_encoder": family_facts.CLIP_L, "text_encoder_2": family_facts.CLIP_G, "text_encoder_3": family_facts.T5},
        _sd3_base,
    ),
    web_uis=WebUIs(lambda config: ("stable-diffusion-3", "sd3"), reads_diffusers_keys=True),
)
