"""Turns the JSON that the kohya_ss GUI saves into the flags that the GUI would give kohya's script."""

import re
from collections.abc import Mapping
from typing import Any

from tunerd.importing.kohya.given import Given
from tunerd.importing.translation import NOT_NEEDED, OFF, TRANSLATED, Settings, Translation

FLAGS = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "lora_network_weights": "network_weights",
    "image_folder": "train_data_dir",
    "batch_size": "vae_batch_size",  # That of the script that prepares a fine-tune's latents.
    "stop_text_encoder_training_pct": "stop_text_encoder_training",
}
# Each checkbox, and the prefix of the script's name that it chooses.
CHECKBOXES = {"sdxl": "sdxl_"} | {
    f"{box}_checkbox": f"{box.removesuffix('1')}_"
    for box in ("sdxl", "flux1", "sd3", "hunyuan_image", "anima", "lumina")
}
# The GUI saves every field, and passes on only those of the chosen model.
MODEL_FIELDS = {
    "flux_": r"flux1?_.*|ae|model_(prediction_)?type|timestep_sampling|discrete_flow_shift|guidance_scale",
    "sd3_": r"sd3_.*|clip_g|weighting_scheme|logit_(mean|std)|mode_scale|t5xxl_(device|dtype)",
    "another model": r"(hunyuan|anima|lumina)_.*",
}
BLOCK_ARGUMENTS = r"(down|mid|up)_lr_weight|block_lr_zero_threshold|(conv_)?block_(dims|alphas)"
FLUX_ARGUMENTS = r"(img|txt|single)_(\w+_)?dim|in_dims|train_\w+_block_indices|train_blocks|split_qkv|train_t5xxl"
LYCORIS_ARGUMENTS = r"conv_(dim|alpha)|LyCORIS_preset|use_(tucker|scalar)|rank_dropout_scale|train_norm|dora_wd"
LOKR_ARGUMENTS = r"factor|use_cp|decompose_both"
OTHER_ARGUMENTS = r"unit|constrain|rescaled|train_on_input|bypass_mode|ggpo_\w+|enable_all_linear"
COMMON_ARGUMENTS = r"(rank|module)_dropout|loraplus_\w+"
ARGUMENTS = f"{BLOCK_ARGUMENTS}|{FLUX_ARGUMENTS}|{LYCORIS_ARGUMENTS}|{LOKR_ARGUMENTS}|{OTHER_ARGUMENTS}"
# For each LoRA_type: the module, LyCORIS's algorithm, and the fields that go to network_args.
LORA_TYPES = {
    "Standard": ("networks.lora", "", BLOCK_ARGUMENTS),
    "Kohya LoCon": ("networks.lora", "", f"{BLOCK_ARGUMENTS}|conv_(dim|alpha)"),
    "Flux1": ("networks.lora_flux", "", FLUX_ARGUMENTS),
    "Kohya LoKr": ("networks.lokr", "", "conv_(dim|alpha)|use_tucker|factor"),
    "LoCon": ("lycoris.kohya", "locon", LYCORIS_ARGUMENTS),
    "LyCORIS/LoCon": ("lycoris.kohya", "locon", LYCORIS_ARGUMENTS),
    "LyCORIS/LoKr": ("lycoris.kohya", "lokr", f"{LYCORIS_ARGUMENTS}|{LOKR_ARGUMENTS}"),
}


def script_of(config: Mapping[str, Any]) -> str:
    prefix = next((prefix for box, prefix in CHECKBOXES.items() if config.get(box) is True), "")
    if "token_string" in config:
        return f"{prefix}train_textual_inversion"
    if "network_dim" in config or "LoRA_type" in config:
        return f"{prefix}train_network"
    return f"{prefix}train" if prefix else "fine_tune" if "image_folder" in config else "train_db"


def add_settings(flags: Given, config: Mapping[str, Any], translation: Translation) -> None:
    fields, script = Settings(translation, {}, config, {}, {}), script_of(config)
    is_multires, lora_type = fields.text("noise_offset_type") == "Multires", fields.text("LoRA_type") or "Standard"
    module, algorithm, arguments = LORA_TYPES.get(lora_type, (lora_type, "", "conv_(dim|alpha)"))
    unused = [pattern for prefix, pattern in MODEL_FIELDS.items() if not script.startswith(prefix)]
    unused += [ARGUMENTS, "noise_offset|noise_offset_random.*|adaptive_noise.*" if is_multires else "multires_noise.*"]
    meanings = {"noise_offset_type": "the kind of noise", "sample_prompts": "validation.prompts"}
    meanings |= {"additional_parameters": "each of its flags is listed"} | dict.fromkeys(
        CHECKBOXES, "the model's family"
    )
    derived = _derived(fields)
    for name, value in config.items():
        if fields.text(name).lower() in OFF:  # Even a max_grad_norm of 0.
            fields.note(NOT_NEEDED, "the GUI passes on no value that is empty, 0 or false", name)
        elif name in meanings:
            fields.note(TRANSLATED, meanings[name], name)
        elif name in derived:
            flags.add(derived[name][0], name, derived[name][1])
        elif re.fullmatch(f"{arguments}|{COMMON_ARGUMENTS}", name):
            flags.add(f"network_args.{name.removeprefix('LyCORIS_')}", name, value)
        elif re.fullmatch("|".join([*unused, "epoch|lr_warmup"]), name):
            fields.note(NOT_NEEDED, "the GUI does not use it with these settings", name)
        elif name != "LoRA_type":
            flags.add(FLAGS.get(name, name.removeprefix("sd3_")), name, value)
    if script.endswith("network"):
        flags.add("network_module", "LoRA_type.network_module", module)
        if algorithm:
            flags.add("network_args.algo", "LoRA_type.algo", algorithm)
        if fields.number("unet_lr") and not fields.number("text_encoder_lr"):
            flags.add("network_train_unet_only", "network_train_unet_only (since text_encoder_lr is 0)", "true")
        elif fields.number("text_encoder_lr") and not fields.number("unet_lr"):
            flags.add("network_train_text_encoder_only", "network_train_text_encoder_only (since unet_lr is 0)", "true")
    if fields.text("lr_scheduler") == "cosine_with_restarts" and "lr_scheduler_num_cycles" not in flags.values:
        flags.add("lr_scheduler_num_cycles", "lr_scheduler_num_cycles (from epoch)", fields.number("epoch") or 1)


def _derived(fields: Settings) -> dict[str, tuple[str, Any]]:
    """The fields from which the GUI computes a flag, each with that flag and its value."""
    derived: dict[str, tuple[str, Any]] = {}
    if not (fields.number("max_train_steps") or fields.number("max_train_epochs") or fields.text("dataset_config")):
        derived["epoch"] = ("max_train_epochs", fields.text("epoch"))
    if not fields.number("lr_warmup_steps"):
        derived["lr_warmup"] = ("lr_warmup_steps", f"{fields.text('lr_warmup')}%")
    if fields.text("image_folder") and not fields.flag("generate_caption_database"):
        name = "caption_metadata_filename"
        derived[name] = ("in_json", f"{fields.text('train_dir')}/{fields.text(name)}")
    elif fields.text("image_folder"):  # The GUI would first gather the caption files into that metadata.
        derived["image_folder"] = ("image_dir", fields.text("image_folder"))
    return derived
