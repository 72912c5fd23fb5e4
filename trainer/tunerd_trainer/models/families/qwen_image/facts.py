from tunerd_trainer.models.family_facts import (
    ATTENTION,
    TEXT_ATTENTION,
    FamilyFacts,
    Flow,
    SingleFile,
    WebUIs,
    qwen_vae_latents,
)

PATCH = 2
MLPS = tuple(f"{stream}_mlp.{layer}" for stream in ("img", "txt") for layer in ("net.0.proj", "net.2"))

FACTS = FamilyFacts(
    name="qwen-image",
    implementation="qwen_image.model:QwenImage",
    pipeline="QwenImagePipeline",
    published=("Qwen/Qwen-Image-2512", "Qwen/Qwen-Image"),
    denoiser="transformer",
    text_encoder_count=1,
    latents=lambda configs: qwen_vae_latents(configs, PATCH, native_side=128),
    transformer_blocks=("transformer_blocks",),
    default_text_tokens=512,
    pads_text=False,
    text_length_class=lambda tokens: 0,
    long_tokenizer="tokenizer",
    flow=Flow(),
    lora_targets=(*ATTENTION, *TEXT_ATTENTION, *MLPS),
    single_file=SingleFile(("transformer_blocks.0.img_mod.1.weight",), reads_vae=False),
    web_uis=WebUIs(lambda config: ("qwen-image", "qwen_image"), reads_diffusers_keys=True, reads_kohya_keys=False),
)
