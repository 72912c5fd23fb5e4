from dataclasses import replace

from tunerd_trainer.models.families.wan.facts import FACTS as WAN
from tunerd_trainer.models.families.wan.facts import frame_rate
from tunerd_trainer.models.family_facts import Config, Configs, Video


def _unsupported_variant(index: Config, configs: Configs) -> str:
    if index.get("expand_timesteps"):
        return "Wan 2.2 TI2V-5B saved for image to video (its published pipeline trains from text)"
    return (
        "a model that is given the first and the last frame" if configs["transformer"].get("pos_embed_seq_len") else ""
    )


FACTS = replace(
    WAN,
    name="wan-i2v",
    implementation="wan_i2v.model:WanImageToVideo",
    pipeline="WanImageToVideoPipeline",
    published=(
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
        "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers",
    ),
    optional_parts=("image_encoder", "image_processor"),  # Wan 2.2 has neither.
    part_classes={"image_processor": "transformers:CLIPImageProcessorPil"},  # The other one needs torchvision.
    video=Video(frame_rate, starts_from_image=True),
    unsupported_variant=_unsupported_variant,
    lora_targets=(*WAN.lora_targets, "add_k_proj", "add_v_proj"),
)
