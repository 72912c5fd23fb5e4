"""Identifies the contents of a LoRA file from the names and shapes of its tensors, and refuses what cannot be used."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tunerd_proto.v1 import Problem
from tunerd_trainer.models.family_facts import Shapes
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.lora_names import KEY_ENDING, Place, locate
from tunerd_trainer.problems import ProblemError, fixable, refusal

# Textual inversions, as AUTOMATIC1111, OneTrainer, ai-toolkit and diffusers save them, alone or beside a LoRA.
EMBEDDING = re.compile(r"bundle_emb\..+|emb_params|string_to_param.*|clip_[lg](_out)?|t5(_out)?|<.+>")
MERGE_FIX = "Merge it into the model with the program that made it, and give the result as model.path."
# By a pattern of their keys: what such weights are.
OTHER_KINDS = {
    r"\.hada_": "it is a LoHa",
    r"\.(oft_|boft_)": "it is an OFT",
    r"\.(ia3_l|on_input)\b": "it is an (IA)^3",
    r"\.[ab][12]\.weight$": "it is a GLoRA",
    r"\.(diff|diff_b|w_norm|b_norm|set_weight|lora_B\.bias)$": "it also changes whole weights, norms or biases",
}
# The tensors that a layer may have, besides its alpha and a DoRA's magnitudes.
LORA_FORMS = ({"down", "up"}, {"down", "mid", "up"})
LOKR_FORMS = tuple(
    small | large
    for small in ({"w1"}, {"w1_a", "w1_b"})
    for large in ({"w2"}, {"w2_a", "w2_b"}, {"w2_a", "w2_b", "t2"})
)

Refuse = Callable[[str, str], ProblemError]  # From the cause and the fix.


@dataclass(frozen=True)
class FileLayer:
    place: Place
    keys: Mapping[str, str]  # By the kind of tensor, as `KEY_ENDINGS` names it.
    shapes: Shapes  # Likewise.

    @property
    def method(self) -> str:
        return (
            "lokr" if "down" not in self.keys else "dora" if self.keys.keys() & {"magnitude", "dora_scale"} else "lora"
        )

    @property
    def scales_columns(self) -> bool:
        """A DoRA with a magnitude for each input, where PEFT's has one for each output."""
        shape = self.shapes.get("dora_scale", ())
        return len(shape) > 1 and shape[0] == 1 < shape[1]

    @property
    def rank(self) -> int:
        """The least `lora.rank` with which an adapter can take these weights."""
        if "down" in self.keys or self.keys.keys() & {"w2_b", "t2"} == {"w2_b"}:
            return self.shapes["down" if "down" in self.keys else "w2_b"][0]
        sides = self.shapes["w2"][:2] if "w2" in self.keys else (self.shapes["w2_a"][1], self.shapes["w2_b"][1])
        return rank_for_full_matrix(*sides)


@dataclass(frozen=True)
class LoraContents:
    layers: list[FileLayer]
    embeddings: list[str]  # Their keys. Like the next, they are passed over.
    unread_text: list[str]


def rank_for_full_matrix(rows: int, columns: int) -> int:
    """From this rank on, a LoKr's large factor is one full matrix. It is LyCORIS's rule."""
    return math.ceil(max(rows, columns) / 2)


def method_for(layers: Iterable[FileLayer]) -> str:
    """Some of a DoRA's layers may be plain LoRAs."""
    return max((each.method for each in layers), key=("lora", "dora", "lokr").index)


def unusable_lora(file: str, key: str, why: str, fix: str) -> ProblemError:
    return refusal("LORA_MISMATCH", f"{file} cannot be used as {key}: {why.rstrip('.')}.", fix, field=key)


def column_dora_problem() -> Problem:
    reason = (
        "The adapter is a DoRA that scales its layers' inputs, as lora.init does. diffusers has no format for that."
    )
    return fixable("FORMAT_UNSUPPORTED", "export.format", reason, ["export.format=auto"])


def lora_contents(shapes: Shapes, layout: Layout, refuse: Refuse, *, with_text: bool) -> LoraContents:
    original = layout.family.original_names(layout.denoiser)
    found: dict[Place, dict[str, str]] = defaultdict(dict)
    embeddings, unread_text, others = [], [], []
    for key in sorted(shapes):
        ending = KEY_ENDING.search(key)
        place = locate(key[: ending.start()] if ending else key, original)
        if EMBEDDING.fullmatch(key):
            embeddings.append(key)
        elif place.text_encoder and not with_text:
            unread_text.append(key)
        elif not ending:
            others.append(key)
        elif (twin := found[place].setdefault(str(ending.lastgroup), key)) != key:
            raise refuse(f"it has the same weights twice, as {twin} and {key}", "Remove one of the two from the file.")
    if others:
        raise _other_kind(others, refuse, has_factors=bool(found))
    layers = [
        FileLayer(place, keys, {kind: shapes[key] for kind, key in keys.items()}) for place, keys in found.items()
    ]
    if not layers:
        kind = (
            "only text encoder weights" if unread_text else "only a textual inversion" if embeddings else "no weights"
        )
        raise refuse(f"it has {kind}", "Give a LoRA that adapts the denoiser.")
    _require_one_method(layers, refuse)
    return LoraContents(layers, embeddings, unread_text)


def _other_kind(keys: list[str], refuse: Refuse, *, has_factors: bool) -> ProblemError:
    for pattern, kind in OTHER_KINDS.items():
        if example := next((key for key in keys if re.search(pattern, key)), None):
            return refuse(f"{kind} (see {example}), and tunerd trains only LoRA, DoRA and LoKr", MERGE_FIX)
    if has_factors:
        return refuse(f"besides an adapter's weights, it has {len(keys)} others, such as {keys[0]}", MERGE_FIX)
    why = f"it has a model's own weights, such as {keys[0]}, and no adapter's"
    return refuse(why, "If it is a checkpoint, give it as model.path. If it is a VAE, give it as model.vae.")


def _require_one_method(layers: list[FileLayer], refuse: Refuse) -> None:
    for layer in layers:
        kinds, name = layer.keys.keys() - {"alpha", "magnitude", "dora_scale"}, layer.place.name
        if kinds not in (*LORA_FORMS, *LOKR_FORMS) or any(
            len(layer.shapes[kind]) < 2 or 0 in layer.shapes[kind] for kind in kinds
        ):
            why = f"its weights for {name} are incomplete ({', '.join(layer.keys.values())})"
            raise refuse(why, "Save or download the file again.")
        if layer.method == "lokr" and layer.keys.keys() & {"magnitude", "dora_scale"}:
            raise refuse(f"it is a LoKr with a DoRA's magnitudes (see {name}), which tunerd does not train", MERGE_FIX)
    if len({layer.method == "lokr" for layer in layers}) > 1:
        raise refuse("some of its layers have a LoKr and some a LoRA, and a run trains only one kind", MERGE_FIX)
    if len({layer.scales_columns for layer in layers if layer.method == "dora"}) > 1:
        raise refuse("it is a DoRA that scales the inputs of some layers and the outputs of others", MERGE_FIX)
