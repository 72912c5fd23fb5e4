"""Finds which of kohya's scripts the settings are for, and translates the base model."""

from typing import NamedTuple

from tunerd.importing.places import Places
from tunerd.importing.translation import LOST, TRANSLATED, UNSUPPORTED, Note, Settings, Translation

OTHER_FAMILIES = ("lumina", "hunyuan_image", "anima")
# For each family: the flags that only its scripts have.
FAMILY_FLAGS = {
    "sd3": ("clip_g", "training_shift"),
    "flux": ("ae", "model_prediction_type"),
    "lumina": ("gemma2",),
    "hunyuan_image": ("byt5",),
    "anima": ("qwen3",),
}


class Script(NamedTuple):
    name: str  # Empty if the user did not say.
    family: str  # `unet` stands for SD and SDXL, where nothing tells them apart.
    trains: str  # `network`, `controlnet`, `model`, or something that tunerd cannot train.


def script_of(name: str, flags: Settings, translation: Translation) -> Script:
    """kohya has a script for each family and method. Without its name, the flags show which one they are for."""
    module = flags.text("network_module")
    if name:
        family = next((each for each in ("sdxl", *FAMILY_FLAGS) if name.startswith(f"{each}_")), "sd")
        kinds = {
            "inversion": "a text embedding",
            "lllite": "ControlNet-LLLite",
            "flux_train_control": "a Flux ControlNet",
        }
        kinds |= {"leco": "a LECO slider", "network": "network", "control": "controlnet"}
        trains = next((kind for word, kind in kinds.items() if word in name), "model")
    else:
        found = (each for each, own in FAMILY_FLAGS.items() if module.endswith(each) or any(map(flags.is_given, own)))
        family = next(found, "unet")
        signs = {
            "token_string": "a text embedding",
            "cond_emb_dim": "ControlNet-LLLite",
            "control_net_lr": "controlnet",
        }
        signs |= {"network_module": "network", "network_dim": "network"}
        trains = next((kind for flag, kind in signs.items() if flags.is_given(flag)), "model")
    label = f"{name}.py" if name else "the script"
    if family in OTHER_FAMILIES:
        translation.notes.append(Note(LOST, label, f"tunerd cannot train the family {family}", "model.path"))
    if trains not in ("network", "controlnet", "model"):
        translation.notes.append(Note(LOST, label, f"tunerd cannot train {trains}; a LoRA is the nearest", "method"))
    elif not name:
        text = f"not named, so taken to train a {'SD or SDXL' if family == 'unet' else family} {trains}"
        translation.notes.append(Note(TRANSLATED, label, text))
    return Script(name, "chroma" if flags.text("model_type") == "chroma" else family, trains)


def translate_model(flags: Settings, script: Script, places: Places) -> None:
    if not flags.text("pretrained_model_name_or_path"):
        flags.lose("pretrained_model_name_or_path", "the settings name no model", "model.path")
    places.put_weights(flags, "pretrained_model_name_or_path", "model.path")
    places.put_weights(flags, "vae", "model.vae")
    if flags.flag("v2") and flags.text("pretrained_model_name_or_path").lower().endswith((".safetensors", ".ckpt")):
        release = "2-1" if flags.flag("v_parameterization") else "2-1-base"
        flags.put("model.pipeline", f"sd2-community/stable-diffusion-{release}", "v2")
    if flags.flag("train_inpainting"):
        flags.lose("train_inpainting", "tunerd cannot train an inpainting model", "model.path")
    _text(flags, script)
    if script.trains == "controlnet":
        flags.put("method", "controlnet")
    elif script.trains == "model":
        flags.put("method", "full")
        if script.name == "train_db" and flags.number("stop_text_encoder_training") >= 0:
            why = "train_db.py also trains the text encoder, which stays frozen in a full fine-tune here"
            flags.note(UNSUPPORTED, why, "stop_text_encoder_training", with_defaults=True)


def _text(flags: Settings, script: Script) -> None:
    if script.family in ("sd3", "flux", "chroma"):
        flags.copy({"t5xxl_max_token_length": "model.max_text_tokens"}, numbers=True)
    elif flags.number("max_token_length") > 75:
        flags.copy({"max_token_length": "model.max_text_tokens"}, numbers=True)
    if script.family == "flux":
        flags.copy({"guidance_scale": "model.embedded_guidance"}, numbers=True)
    # kohya ignores clip_skip for SDXL, and takes the second-last layer. So only above 2 does the family matter.
    if script.family == "unet" and flags.number("clip_skip") > 2:
        why = "kohya uses this for SD and ignores it for SDXL; give the script's name too"
        flags.lose("clip_skip", why, "model.clip_skip")
    elif script.family in ("sd", "unet") and flags.number("clip_skip") > 1:
        flags.copy({"clip_skip": "model.clip_skip"}, numbers=True)
