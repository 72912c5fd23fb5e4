from tunerd_trainer.models.family_facts import FamilyFacts, SingleFile, WebUIs, downsampling, vae_latents

FACTS = FamilyFacts(
    name="sdxl",
    implementation="sdxl.model:SDXL",
    pipeline="StableDiffusionXLPipeline",
    denoiser="unet",
    text_encoder_count=2,
    latents=lambda configs: vae_latents(configs, downsampling(configs["unet"]), configs["unet"]["sample_size"]),
    transformer_blocks=("transformer_blocks",),
    resnet_blocks=("resnets",),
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
        in_automatic1111=True,
    ),
)
