"""Translates what SimpleTuner trains: the whole model, a ControlNet, or a PEFT or LyCORIS adapter."""

from tunerd.importing.layers import ATTENTION, CHROMA, FLUX, JOINT_ATTENTION, JOINT_MLP, MLP
from tunerd.importing.simpletuner.files import Config
from tunerd.importing.simpletuner.lycoris import translate_lycoris
from tunerd.importing.simpletuner.model import Model
from tunerd.importing.translation import LORA_SCALE_NOTE, UNSUPPORTED, Settings, Translation
from tunerd.importing.weights import NO_SUCH_ADAPTER

TEXT_ATTENTION, TEXT_MLP = JOINT_ATTENTION[len(ATTENTION) :], JOINT_MLP[len(MLP) :]
# The values of `flux_lora_target`.
CHROMA_TARGETS = {
    "mmdit": ATTENTION,
    "context": TEXT_ATTENTION,
    "context+ffs": TEXT_ATTENTION + TEXT_MLP,
    "all": CHROMA.attention,
    "all+ffs": CHROMA.all,
    "all+ffs+embedder": (*CHROMA.all, "x_embedder"),
    "ai-toolkit": CHROMA.all,
}
FLUX_TARGETS = CHROMA_TARGETS | {
    "ai-toolkit": FLUX.all,
    "tiny": ("single_transformer_blocks.7.proj_out", "single_transformer_blocks.20.proj_out"),
    "nano": ("single_transformer_blocks.7.proj_out",),
}
NAMED_TARGETS = {"flux": FLUX_TARGETS, "chroma": CHROMA_TARGETS}


def translate_method(translation: Translation, flags: Settings, config: Config, model: Model) -> str:
    """Returns tunerd's method."""
    is_lora = "lora" in flags.text("model_type")
    if flags.flag("control"):
        flags.lose("control", "tunerd has no method that widens the model's input for a control image", "method")
    if flags.flag("controlnet"):
        flags.put("method", "controlnet", "controlnet", *([] if is_lora else ["model_type"]))
        if not model.family.has_controlnet:
            flags.lose("controlnet", "tunerd trains ControlNets only for SD 1, SD 2 and SDXL", "method")
        if is_lora:
            flags.note(UNSUPPORTED, "the whole ControlNet is trained", "model_type")
    elif not is_lora:
        is_bitfit = flags.flag("use_bitfit") or flags.text("layer_freeze_strategy") == "bitfit"
        names = ("use_bitfit", "layer_freeze_strategy") if is_bitfit else ()
        flags.put("method", "bitfit" if is_bitfit else "full", "model_type", *names)
    else:
        if flags.text("lora_type").lower() == "lycoris":
            translate_lycoris(translation, flags, config, model.family.layers)
        else:
            _peft(flags, model)
        _start_and_text_encoders(flags, config, model)
    return str(translation.values.get("method", "lora"))


def _peft(flags: Settings, model: Model) -> None:
    is_dora = flags.flag("use_dora")
    flags.put("method", "dora" if is_dora else "lora", "model_type", *(["use_dora"] if is_dora else []))
    flags.copy({"lora_rank": "lora.rank", "lora_alpha": "lora.alpha"}, numbers=True)
    if flags.text("lora_dropout"):
        flags.put("lora.dropout", flags.number("lora_dropout"), "lora_dropout")
    elif not model.family.is_flow and model.name != "pixart_sigma":  # Version 1's default applies to UNets only.
        flags.put("lora.dropout", 0.1, "model_type", how="SimpleTuner's default")
    for name in ("lora_type", "peft_lora_mode"):
        if flags.text(name).lower() not in ("", "standard"):
            flags.lose(name, NO_SUCH_ADAPTER, "method")
    if flags.text("lora_init_type") not in ("", "default"):
        flags.note(UNSUPPORTED, "the adapter starts as PEFT's does by default", "lora_init_type")
    if isinstance(targets := flags.get("peft_lora_target_modules"), list) and targets:
        flags.put("lora.targets", targets, "peft_lora_target_modules")
    elif flags.text("peft_lora_target_modules") not in ("", "[]"):
        flags.lose("peft_lora_target_modules", "only a list of names is read", "lora.targets")
    elif named := NAMED_TARGETS.get(model.name):
        choices = {name: list(targets) for name, targets in named.items()}
        flags.choose("flux_lora_target", "lora.targets", choices, "list the layers in lora.targets")
    else:
        flags.put("lora.targets", list(model.family.lora_targets), "model_type", how="SimpleTuner's default")


def _start_and_text_encoders(flags: Settings, config: Config, model: Model) -> None:
    if first := flags.text("init_lora"):
        flags.put("lora.init", config.locate(first, may_be_on_hub=True), "init_lora")
        if flags.number("lora_alpha") not in (0, flags.number("lora_rank")):
            flags.note(UNSUPPORTED, LORA_SCALE_NOTE, "init_lora")
    if flags.flag("train_text_encoder") and model.family.has_clip:
        flags.put("lora.text_encoders", True, "train_text_encoder", how="for CLIP only")
        flags.copy({"text_encoder_lr": "lora.text_learning_rate"}, numbers=True)
