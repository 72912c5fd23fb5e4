from tunerd_trainer.models.families.unet_names import unet_names
from tunerd_trainer.models.family_facts import (
    Config,
    FamilyFacts,
    Shapes,
    SingleFile,
    WebUIs,
    downsampling,
    vae_latents,
)


def _sd_base(shapes: Shapes) -> str:
    """Some SD 2 models predict v and some the noise, and their weights do not say which."""
    text_width = next((shape[-1] for key, shape in shapes.items() if key.endswith(".attn2.to_k.weight")), 0)
    return "stable-diffusion-v1-5/stable-diffusion-v1-5" if text_width == 768 else ""


def _sd_tags(config: Config) -> tuple[str, str]:
    if config.get("cross_attention_dim") != 1024:
        return "stable-diffusion-v1", "sd_v1"
    if config["sample_size"] == 96:
        return "stable-diffusion-v2-768-v", "sd_v2_v"
    return "stable-diffusion-v2-512", "sd_v2"


FACTS = FamilyFacts(
    name="sd",
    implementation="sd.model:SD",
    pipeline="StableDiffusionPipeline",
    published=("stable-diffusion-v1-5/stable-diffusion-v1-5",),
    denoiser="unet",
    text_encoder_count=1,
    clip_count=1,
    default_clip_skip=1,
    latents=lambda configs: vae_latents(configs, downsampling(configs["unet"]), configs["unet"]["sample_size"]),
    transformer_blocks=("transformer_blocks",),
    resnet_blocks=("resnets",),
    rescales_guidance=True,
    controlnet_pipeline="StableDiffusionControlNetPipeline",
    single_file=SingleFile(
        ("input_blocks.0.0.weight", "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"),
        _sd_base,
        {"text_encoder": "cond_stage_model."},
    ),
    original_names=unet_names,
    web_uis=WebUIs(_sd_tags, reads_diffusers_keys=False, in_automatic1111=True),
)
