"""SimpleTuner's defaults in versions 1.1.5 and 4.8, and which of the two a config was written for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunerd.importing.simpletuner.files import Config
from tunerd.importing.translation import TRANSLATED, UNSUPPORTED, Note

OLD_DEFAULTS = {
    "model_type": "full",
    "train_batch_size": 4,
    "mixed_precision": "bf16",
    "learning_rate": 4e-7,
    "lr_scheduler": "sine",
    "lr_warmup_steps": 500,
    "lr_power": 0.8,
    "lr_end": 4e-7,
    "max_grad_norm": 2,
    "lora_rank": 16,
    "flux_lora_target": "all",
    "ema_decay": 0.995,
    "noise_offset": 0.1,
    "noise_offset_probability": 0.25,
    "timestep_bias_multiplier": 1,
    "timestep_bias_begin": 0,
    "timestep_bias_end": 1000,
    "huber_schedule": "snr",
    "checkpointing_steps": 500,
    "checkpoints_total_limit": 0,
    "validation_steps": 100,
    "validation_guidance": 7.5,
    "validation_num_inference_steps": 30,
    "validation_negative_prompt": "blurry, cropped, ugly",
    "inference_scheduler_timestep_spacing": "trailing",
}
CHANGED_DEFAULTS = {
    "lr_scheduler": "constant_with_warmup",
    "lr_warmup_steps": 0,
    "caption_dropout_probability": 0.1,
    "lora_dropout": 0.1,
    "grad_clip_method": "value",
    "gradient_checkpointing": True,
    "checkpoints_total_limit": 5,
    "validation_resolution": 256,
}


@dataclass(frozen=True)
class Version:
    number: str
    defaults: Mapping[str, Any]
    clipped_families: tuple[str, ...]  # Their gradient norm is forced down to 0.01.
    signs: tuple[str, ...]  # Patterns of the flags that the other version does not have.


OLD = Version(
    "1.1.5",
    OLD_DEFAULTS,
    ("sd3", "pixart_sigma"),
    (
        *("sd3", "flux", "pixart_sigma", "legacy", "kolors", "adam_bfloat16", "pure_bf16", "allow_tf32"),
        *("flux_(schedule|use|beta)_.*", "flow_matching_.*", "enable_xformers.*", "validation_torch_compile.*"),
    ),
)
NEW = Version(
    "4.8",
    OLD_DEFAULTS | CHANGED_DEFAULTS,
    ("pixart_sigma",),
    (
        *("model_flavour", "(checkpoint|validation)_(step|epoch)_interval", "loss_type", "huber_.*", "peft_lora_.*"),
        *("fused?_qkv_projections", ".*assistant_lora.*", ".*group_offload.*", "ramtorch.*", "musubi_.*", "sdnq_.*"),
        *("tread_config", "conditioning_multidataset_sampling", "offload_during_.*", "lora_format", "dynamo_mode"),
        *("fsdp_.*", "validation_(method|multigpu|preview.*|adapter_.*)", "strict_epoch_limit", "lr_scale_sqrt"),
    ),
)
OLD_FAMILIES = ("", "sdxl", "sd3", "flux", "pixart_sigma", "legacy", "kolors", "smoldit", "deepfloyd")


def detect_version(config: Config) -> tuple[Version, Note]:
    """Also returns the note that says why, and which of the defaults that differ between the versions apply."""
    new, old = (_sign(config, version) for version in (NEW, OLD))
    if not new and (family := str(config.flags.get("model_family") or "").lower()) not in OLD_FAMILIES:
        new = f"the family is {family[:40]}"
    if not new and "model_family" in config.flags and not config.flags.get("pretrained_model_name_or_path"):
        new = "the file names a family and no model"
    old = old or ("it is an env file" if config.is_env_file else "")
    version, why = (NEW, new) if new else (OLD, old or "no key shows the version (add model_flavour for 4.8's)")
    applied = [f"{name} {version.defaults.get(name, 'off')}" for name in CHANGED_DEFAULTS if name not in config.flags]
    text = f"{version.number}'s defaults apply, since {why}" + (f": {', '.join(applied)}" if applied else "")
    return version, Note(TRANSLATED if new or old else UNSUPPORTED, "version", text)


def _sign(config: Config, version: Version) -> str:
    found = (name for name in config.written if re.fullmatch("|".join(version.signs), name))
    return next((f"the file has {name}" for name in found), "")
