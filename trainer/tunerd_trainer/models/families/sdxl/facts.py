from tunerd_trainer.models.families.unet_names import unet_names
from tunerd_trainer.models.family_facts import Distilled, FamilyFacts, SingleFile, WebUIs, downsampling, vae_latents

BASE = "stabilityai/stable-diffusion-xl-base-1.0"

FACTS = FamilyFacts(
    name="sdxl",
    implementation="sdxl.model:SDXL",
    pipeline="StableDiffusionXLPipeline",
    published=(BASE,),
    denoiser="unet",
    text_encoder_count=2,
    clip_count=2,
    default_clip_skip=2,
    latents=lambda configs: vae_latents(configs, downsampling(configs["unet"]), configs["unet"]["sample_size"]),
    transformer_blocks=("transformer_blocks",),
    resnet_blocks=("resnets",),
    distilled=lambda name, index, configs: Distilled(BASE) if "turbo" in name else None,
    rescales_guidance=True,
    controlnet_pipeline="StableDiffusionXLControlNetPipeline",
    single_file=SingleFile(
        ("label_emb.0.0.weight", "add_embedding.linear_1.weight"),
        lambda shapes: BASE,
        {"text_encoder": "conditioner.embedders.0.", "text_encoder_2": "conditioner.embedders.1."},
    ),
    original_names=unet_names,
    web_uis=WebUIs(
        lambda config: ("stable-diffusion-xl-v1-base", "sdxl_base_v1-0"),
        reads_diffusers_keys=False,
        unconverted_layers=("add_embedding.",),
        in_automatic1111=True,
    ),
)
