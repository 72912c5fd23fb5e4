"""Translates kohya's base model, and what is trained on it."""

from typing import NamedTuple

from tunerd.importing import layers
from tunerd.importing.places import Places
from tunerd.importing.translation import LOST, NOT_NEEDED, TRANSLATED, UNSUPPORTED, Note, Settings, Translation
from tunerd.importing.weights import FULL_MATRIX_RANK

OTHER_FAMILIES = ("lumina", "hunyuan_image", "anima")
# For each family: the flags that only its scripts have.
FAMILY_FLAGS = {
    "sd3": ("clip_g", "training_shift"),
    "flux": ("ae", "model_prediction_type"),
    "lumina": ("gemma2",),
    "hunyuan_image": ("byt5",),
    "anima": ("qwen3",),
}
MODULES = {"networks.lora": "lora", "networks.lora_flux": "lora", "networks.lora_sd3": "lora", "networks.lokr": "lokr"}
ALGORITHMS = {"lora": "lora", "locon": "lora", "lokr": "lokr"}
UNET_PRESETS = {
    "full": (*layers.UNET_TRANSFORMERS, *layers.UNET_RESNETS),
    "attn-mlp": layers.UNET_TRANSFORMERS,
    "unet-transformer-only": layers.UNET_TRANSFORMERS,
    "attn-only": layers.ATTENTION,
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
    if script.trains == "network":
        _network(flags, script.family)
        _text_encoders(flags, script)
        _frozen_weights(flags, places)
    elif script.trains == "controlnet":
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


def _network(flags: Settings, family: str) -> None:
    is_lycoris = flags.text("network_module").startswith("lycoris")
    name = "network_args.algo" if is_lycoris else "network_module"
    if not (method := (ALGORITHMS if is_lycoris else MODULES).get(flags.text(name).lower())):
        flags.lose(name, "tunerd has no such adapter; it has lora, dora and lokr", "method")
    elif method == "lora" and flags.flag("network_args.dora_wd"):
        flags.put("method", "dora", "network_module", "network_args.algo", "network_args.dora_wd")
    else:
        flags.put("method", method, "network_module", *([name] if is_lycoris else []))
    rank, alpha = flags.number("network_dim"), flags.number("network_alpha")
    if method == "lokr" and (rank > FULL_MATRIX_RANK or flags.flag("network_args.full_matrix")):
        names = ("network_dim", "network_alpha", "network_args.full_matrix")
        flags.put(
            "lora.rank", FULL_MATRIX_RANK, *names, how="at which neither factor is low-rank, and alpha has no effect"
        )
    else:
        flags.put("lora.rank", rank, "network_dim")
        flags.put("lora.alpha", alpha or rank, "network_alpha")
    if method == "lokr" and flags.number("network_args.factor") > 0:
        flags.copy({"network_args.factor": "lora.factor"}, numbers=True)
    if flags.flag("network_args.rs_lora"):
        flags.put("lora.rslora", True, "network_args.rs_lora")
    ratios = ("network_args.loraplus_unet_lr_ratio", "network_args.loraplus_lr_ratio")
    if ratio := next(filter(flags.number, ratios), None):
        flags.copy({ratio: "lora.plus_ratio"}, numbers=True)
    dropout = next(filter(flags.number, ("network_args.dropout", "network_dropout")), None)
    if dropout and method != "lokr":
        flags.put("lora.dropout", flags.number(dropout), dropout, how="which drops the adapter's inputs")
    _targets(flags, family, is_lycoris=is_lycoris)


def _targets(flags: Settings, family: str, *, is_lycoris: bool) -> None:
    """For Flux and Chroma, tunerd's default layers are kohya's."""
    if family == "sd3":
        flags.put("lora.targets", layers.JOINT_BLOCKS)
    if family not in ("sd", "sdxl", "unet"):
        flags.fixed({"network_args.train_blocks": "all"})
        return
    preset = "full" if flags.number("network_args.conv_dim") else "attn-mlp"
    if is_lycoris and (preset := flags.text("network_args.preset")) in UNET_PRESETS:
        flags.note(TRANSLATED, "lora.targets", "network_args.preset")
    flags.put("lora.targets", UNET_PRESETS.get(preset, layers.UNET_TRANSFORMERS))
    for ours, own in (("network_dim", "network_args.conv_dim"), ("network_alpha", "network_args.conv_alpha")):
        if preset != "full":
            flags.note(NOT_NEEDED, "no 3 x 3 convolution is adapted", own)
        elif flags.number(own) == flags.number(ours):
            flags.note(TRANSLATED, "lora.targets", own)
        else:
            flags.note(UNSUPPORTED, f"the convolutions are adapted too, but with {ours}", own)


def text_rates(flags: Settings) -> list[float]:
    """The distinct values of `text_encoder_lr`, which may have one for each encoder."""
    rates = flags.get("text_encoder_lr")
    texts = map(str, rates) if isinstance(rates, list) else flags.text("text_encoder_lr").split()
    return list(dict.fromkeys(flags.number_in("text_encoder_lr", text) for text in texts))


def adapts_text(flags: Settings, script: Script) -> bool:
    """kohya adapts the CLIP encoders unless it is told not to. Chroma has none."""
    is_frozen = flags.flag("network_train_unet_only") or text_rates(flags)[:1] == [0]
    return script.trains == "network" and script.family != "chroma" and not is_frozen


def _text_encoders(flags: Settings, script: Script) -> None:
    if flags.flag("network_train_text_encoder_only"):
        why = "tunerd cannot train the text encoders without the denoiser"
        flags.lose("network_train_text_encoder_only", why, "lora.text_encoders")
    if not adapts_text(flags, script):
        flags.note(TRANSLATED, "the text encoders stay frozen", "network_train_unet_only", "text_encoder_lr")
        return
    flags.put("lora.text_encoders", True, "network_train_unet_only")
    if len(text_rates(flags)) > 1:
        flags.note(UNSUPPORTED, "the CLIP encoders share the first rate, and T5 stays frozen", "text_encoder_lr")


def _frozen_weights(flags: Settings, places: Places) -> None:
    places.put_weights(flags, "network_weights", "lora.init")
    if flags.text("network_weights") and flags.flag("dim_from_weights"):
        flags.note(UNSUPPORTED, "set lora.rank and lora.alpha to the file's", "dim_from_weights")
    if flags.get("base_weights"):
        flags.lose("base_weights", "tunerd does not merge LoRAs; merge them into the model first", "model.path")
    if names := list(filter(flags.flag, ("fp8_base", "fp8_base_unet"))):
        flags.put("model.quantization", "fp8-quanto", *names)
    if flags.number("blocks_to_swap") > 0:
        flags.put("model.offload", True, "blocks_to_swap", how="which offloads as many blocks as it must")
