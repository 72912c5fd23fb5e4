import math
import re

from tunerd_trainer.models.family_facts import (
    ATTENTION,
    Config,
    Configs,
    Distilled,
    FamilyFacts,
    Flow,
    LatentSpec,
    OriginalNames,
    SingleFile,
    WebUIs,
    vae_latents,
)

PATCH = 2
BASE = "Tongyi-MAI/Z-Image"
TURBO = Distilled(
    BASE,
    "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors",
    inference_steps=8,
    guidance=0,  # For this pipeline, 0 is no guidance.
)
TURBO_SHIFT = 3
TEXT_MULTIPLE = 32  # The denoiser fills each caption up to a multiple of this, with a token that it has learned.
NAMES = OriginalNames(
    {
        "attention.qkv$": ("attention.to_q", "attention.to_k", "attention.to_v"),
        "attention.out$": "attention.to_out.0",
        "^(x_embedder|final_layer)": r"all_\1.2-1",
    }
)


def _latents(configs: Configs) -> LatentSpec:
    return vae_latents(configs, PATCH, native_side=128, max_side=min(configs["transformer"]["axes_lens"][1:]) * PATCH)


def _distilled(name: str, index: Config, configs: Configs) -> Distilled | None:
    """No config marks Turbo, but the base model's scheduler has another shift. De-Turbo borrows Turbo's."""
    is_turbo = "turbo" in name or configs["scheduler"].get("shift") == TURBO_SHIFT
    return TURBO if is_turbo and not re.search(r"(?<![a-z])de[-_]?(turbo|distill)", name) else None


FACTS = FamilyFacts(
    name="z-image",
    implementation="z_image.model:ZImage",
    pipeline="ZImagePipeline",
    published=(BASE, "Tongyi-MAI/Z-Image-Turbo"),
    denoiser="transformer",
    text_encoder_count=1,
    latents=_latents,
    transformer_blocks=("noise_refiner", "context_refiner", "layers"),
    default_text_tokens=512,
    pads_text=False,
    text_length_class=lambda tokens: math.ceil(tokens / TEXT_MULTIPLE),  # So that attention needs no mask.
    long_tokenizer="tokenizer",
    flow=Flow(predicts_clean_minus_noise=True),
    distilled=_distilled,
    lora_targets=(*ATTENTION, "feed_forward.w1", "feed_forward.w2", "feed_forward.w3"),
    single_file=SingleFile(("cap_pad_token",), unused_keys=("norm_final.weight",)),
    original_names=lambda config: NAMES,
    web_uis=WebUIs(lambda config: ("z-image", "z_image"), reads_diffusers_keys=True, reads_kohya_keys=False),
)
