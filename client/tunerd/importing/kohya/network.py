"""Translates the adapter that kohya's `train_network.py` scripts train, with its own or LyCORIS's modules."""

from typing import NamedTuple

from tunerd.importing import layers
from tunerd.importing.kohya.model import Script
from tunerd.importing.places import Places
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings
from tunerd.importing.weights import FULL_MATRIX_RANK, LYCORIS_METHODS, NO_SUCH_ADAPTER, put_full_matrix, put_offload


class Preset(NamedTuple):
    """The layers that a network adapts."""

    unet: tuple[str, ...]
    sd_only: tuple[str, ...] = ()  # LyCORIS finds these by names that kohya's SDXL does not have.
    adapts_text: bool = True
    has_whole_blocks: bool = True  # In Flux and SD3.


MODULES = {"networks.lora": "lora", "networks.lora_flux": "lora", "networks.lora_sd3": "lora", "networks.lokr": "lokr"}
ENDS, TIME = ("conv_in", "conv_out"), ("time_embedding.linear_1", "time_embedding.linear_2")
WIDE_CONVOLUTIONS = ("conv1", "conv2", "downsamplers.0.conv", "upsamplers.0.conv", *ENDS)  # Those of 3 x 3.
LOCON = Preset((*layers.UNET.all, *layers.UNET_RESNETS))
LYCORIS_PRESETS = {
    "full": Preset(LOCON.unet, (*ENDS, *TIME)),
    "full-lin": Preset((*layers.UNET.all, "conv_shortcut", "time_emb_proj"), TIME),
    "attn-mlp": Preset(layers.UNET.all),
    "attn-only": Preset(layers.ATTENTION, has_whole_blocks=False),
    "unet-only": Preset(LOCON.unet, (*ENDS, *TIME), adapts_text=False),
    "unet-transformer-only": Preset(layers.UNET.all, adapts_text=False),
    "unet-convblock-only": Preset(layers.UNET_RESNETS, ENDS, adapts_text=False, has_whole_blocks=False),
}
PRESET, CONV_DIM = "network_args.preset", "network_args.conv_dim"


def translate_network(flags: Settings, script: Script, places: Places) -> None:
    _shape(flags)
    if script.family in ("sd", "sdxl", "unet"):
        _unet_targets(flags, script.family)
    else:
        _transformer_targets(flags, script.family)
    _text_encoders(flags, script)
    _frozen_weights(flags, places)


def _is_lycoris(flags: Settings) -> bool:
    return flags.text("network_module").startswith("lycoris")


def _preset(flags: Settings) -> Preset | None:
    """None for a LyCORIS preset that is a file of the user's."""
    if _is_lycoris(flags):
        return LYCORIS_PRESETS.get(flags.text(PRESET))
    return LOCON if flags.number(CONV_DIM) else Preset(layers.UNET.all)


def _shape(flags: Settings) -> None:
    is_lycoris = _is_lycoris(flags)
    name = "network_args.algo" if is_lycoris else "network_module"
    if not (method := (LYCORIS_METHODS if is_lycoris else MODULES).get(flags.text(name).lower())):
        flags.lose(name, NO_SUCH_ADAPTER, "method")
    elif method == "lora" and flags.flag("network_args.dora_wd"):
        flags.put("method", "dora", "network_module", "network_args.algo", "network_args.dora_wd")
    else:
        flags.put("method", method, "network_module", *([name] if is_lycoris else []))
    rank, alpha = flags.number("network_dim"), flags.number("network_alpha")
    if method == "lokr" and (rank >= FULL_MATRIX_RANK or flags.flag("network_args.full_matrix")):
        put_full_matrix(flags, "network_dim", "network_alpha", "network_args.full_matrix")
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


def _unet_targets(flags: Settings, family: str) -> None:
    preset = _preset(flags) or Preset(layers.UNET.all)
    targets = [*preset.unet, *(preset.sd_only if family == "sd" else ())]
    if flags.is_given(CONV_DIM) and not flags.number(CONV_DIM):
        targets = [each for each in targets if each not in WIDE_CONVOLUTIONS]
    flags.put("lora.targets", targets, *([PRESET] if _is_lycoris(flags) and _preset(flags) else []))
    if preset.sd_only and family == "unet":
        why = f"for SD it also adapts {', '.join(preset.sd_only)}; give the script's name too"
        flags.note(UNSUPPORTED, why, PRESET, with_defaults=True)
    for ours, own in (("network_dim", CONV_DIM), ("network_alpha", "network_args.conv_alpha")):
        if "conv1" not in targets:
            flags.note(NOT_NEEDED, "no 3 x 3 convolution is adapted", own)
        elif flags.number(own) == flags.number(ours):
            flags.note(TRANSLATED, "lora.targets", own)
        else:
            flags.note(UNSUPPORTED, f"the convolutions are adapted too, but with {ours}", own)


def _transformer_targets(flags: Settings, family: str) -> None:
    """For Flux and Chroma, tunerd's default layers are kohya's."""
    if family == "sd3":
        flags.put("lora.targets", layers.SD3.all)
    if _is_lycoris(flags) and (preset := _preset(flags)) and preset.has_whole_blocks:
        flags.note(TRANSLATED, "every layer in the blocks", PRESET)
    flags.fixed({"network_args.train_blocks": "all"})


def text_rates(flags: Settings) -> list[float]:
    """The distinct values of `text_encoder_lr`, which may have one for each encoder."""
    rates = flags.get("text_encoder_lr")
    texts = map(str, rates) if isinstance(rates, list) else flags.text("text_encoder_lr").split()
    return list(dict.fromkeys(flags.number_in("text_encoder_lr", text) for text in texts))


def adapts_text(flags: Settings, script: Script) -> bool:
    """kohya adapts the CLIP encoders unless it is told not to. Chroma has none."""
    is_frozen = flags.flag("network_train_unet_only") or text_rates(flags)[:1] == [0]
    if (preset := _preset(flags)) and not preset.adapts_text:
        return False
    return script.trains == "network" and script.family != "chroma" and not is_frozen


def _text_encoders(flags: Settings, script: Script) -> None:
    if flags.flag("network_train_text_encoder_only"):
        why = "tunerd cannot train the text encoders without the denoiser"
        flags.lose("network_train_text_encoder_only", why, "lora.text_encoders")
    if not adapts_text(flags, script):
        flags.note(TRANSLATED, "the text encoders stay frozen", "network_train_unet_only", "text_encoder_lr")
        return
    flags.put("lora.text_encoders", True, "network_train_unet_only")
    if _is_lycoris(flags) and flags.text(PRESET) == "attn-only":
        flags.note(UNSUPPORTED, "the text encoders' MLPs are adapted too", PRESET)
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
    put_offload(flags, ["blocks_to_swap"] if flags.number("blocks_to_swap") > 0 else [])
