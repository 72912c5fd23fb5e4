from tunerd_trainer.models.families.qwen_image_edit.facts import PART_CLASSES
from tunerd_trainer.models.family_facts import (
    ATTENTION,
    Distilled,
    FamilyFacts,
    Flow,
    OriginalNames,
    References,
    SingleFile,
    WebUIs,
    qwen_vae_latents,
)

BASE = "Qwen/Qwen-Image-2.1"
SLOT_SIDE = 2  # One of the text encoder's image tokens stands for a square of latent pixels with this side.

FACTS = FamilyFacts(
    name="qwen-image-2.1",
    implementation="qwen_image21.model:QwenImage21",
    pipeline="QwenImage21Pipeline",
    published=(BASE,),
    denoiser="transformer",
    text_encoder_count=1,
    latents=lambda configs: qwen_vae_latents(configs, SLOT_SIDE, native_side=64),
    transformer_blocks=("transformer_blocks",),
    part_classes=PART_CLASSES,
    tokenizer="processor",
    default_text_tokens=512,
    pads_text=False,  # Even masked padding would move the image's positions, so only equal lengths share a microbatch.
    long_tokenizer="processor",
    flow=Flow(token_side=1),
    references=References(reach_text_encoder=True),
    distilled=lambda name, index, configs: Distilled(BASE) if "turbo" in name else None,
    lora_targets=(*ATTENTION, "img_mlp.proj", "img_mlp.gate_layer", "img_mlp.out"),
    single_file=SingleFile(("txt_in.text_norm.weight",), lambda shapes: BASE, reads_vae=False),
    original_names=lambda config: OriginalNames({"gate_up$": ("gate_layer", "proj")}),
    web_uis=WebUIs(
        lambda config: ("qwen-image-2.1", "qwen_image_2.1"), reads_diffusers_keys=True, reads_kohya_keys=False
    ),
)
