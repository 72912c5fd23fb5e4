"""Translates the keys of any program's LoRA file to diffusers' layer names. Needs no torch, so the daemon can use it.

kohya's keys have `_` for each `.`, which cannot be undone, so all names are compared in that flat form.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tunerd_trainer.models.family_facts import OriginalNames

KEY_ENDINGS = {
    "down": r"(\.lora_A|[._]lora[._]down|\.lora_linear_layer\.down|(?<=_lora\d)\.down)(\.default)?\.weight",
    "up": r"(\.lora_B|[._]lora[._]up|\.lora_linear_layer\.up|(?<=_lora\d)\.up)(\.default)?\.weight",
    "mid": r"\.lora_mid\.weight",
    "alpha": r"\.alpha",
    "magnitude": r"\.(lora_magnitude_vector(\.default)?(\.weight)?|magnitude)",
    "dora_scale": r"\.dora_scale",
} | {kind: rf"\.lokr_{kind}(\.default)?" for kind in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")}
KEY_ENDING = re.compile("|".join(f"(?P<{kind}>{ending})$" for kind, ending in KEY_ENDINGS.items()))

DENOISER_PREFIX = re.compile(
    r"(base_model\.model\.|(model\.)?diffusion_model\.|pipe\.dit\.|_orig_mod\.|lycoris_"
    r"|(lora_)?(unet|transformer(?!_blocks)|dit_model)[._]+)*"
)
TEXT_PREFIX = re.compile(r"(?:lora_te|text_encoder_?)(\d?)[._]|text_encoders\.(\w+)\.(?:transformer\.)?")
CLIP_LAYER = re.compile(r"encoder_layers_\d+_(self_attn|mlp)_\w+|text_projection")
OLD_CLIP_NAMES = OriginalNames({"self_attn.to_(q|k|v|out)$": r"self_attn.\1_proj"})  # diffusers' before PEFT.
# The layers' own names that have more than one word. A flat name does not show where they begin.
LONG_TARGETS = (
    *("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2", "proj_in", "proj_out", "linear_1", "linear_2"),
    *("conv_in", "conv_out", "conv_shortcut", "time_emb_proj", "encoder_hid_proj", "q_proj", "k_proj", "v_proj"),
    *("x_embedder", "context_embedder", "img_in", "txt_in", "in_proj", "out_proj", "in_layer", "out_layer"),
    *("img_mod.1", "txt_mod.1", "modulation.1", "adaLN_modulation.0", "adaLN_modulation.1", "mlp.0", "mlp.2"),
    *("cap_embedder.1", "all_x_embedder.2-1", "patch_proj", "time_embed.0", "time_embed.2", "final_proj"),
    *("final_modulation.1", "time_proj"),
)


@dataclass(frozen=True)
class Place:
    """Where in the model one of a file's layers belongs."""

    text_encoder: str  # The pipeline's part, or empty for the denoiser.
    name: str  # As the file has it, without the prefix.
    layers: tuple[str, ...]  # Flat names. There are several if diffusers splits the layer's rows among them.
    is_swapped: bool = False  # diffusers has the two halves of the layer's rows in the other order.

    @property
    def is_clip(self) -> bool:
        return bool(self.text_encoder and CLIP_LAYER.fullmatch(self.layers[0]))


def flat_name(name: str) -> str:
    return re.sub(r"(?<=to_out)_0$|_processor|text_model_|_orig_mod_", "", name.replace(".", "_"))


def locate(layer: str, original: OriginalNames) -> Place:
    """`layer` is a key without its ending."""
    if text := TEXT_PREFIX.match(layer):
        number, name = text[1] or ("2" if text[2] == "clip_g" else "1"), layer[text.end() :]
        return Place("text_encoder" + ("" if number == "1" else f"_{number}"), name, _renamed(name, OLD_CLIP_NAMES))
    name = DENOISER_PREFIX.sub("", layer, count=1)
    return Place("", name, _renamed(name, original), flat_name(name) in map(flat_name, original.swapped))


def target_for(flat: str, defaults: Sequence[str]) -> str:
    """The entry for `lora.targets` that includes the layer."""
    matches = [each for each in (*defaults, *LONG_TARGETS) if f"_{flat}".endswith(f"_{flat_name(each)}")]
    return max(matches, key=lambda each: len(flat_name(each)), default=flat.rpartition("_")[2])


def _renamed(name: str, original: OriginalNames) -> tuple[str, ...]:
    names = [flat_name(name)]
    for dotted, replacement in original.rules.items():
        if re.search(pattern := dotted.replace(".", "_"), names[0]):
            parts = replacement if isinstance(replacement, tuple) else (replacement,)
            names = [flat_name(re.sub(pattern, part, each)) for each in names for part in parts]
    return tuple(names)
