"""Sorts the trained weights into groups by their learning rate: for LoRA+, and for the text encoders."""

from dataclasses import dataclass

from torch import Tensor

from tunerd_proto.v1 import LoraSpec
from tunerd_trainer.models.modules import TEXT_ENCODER

UP_MATRIX = "lora_B"


@dataclass(frozen=True)
class ParameterGroup:
    weights: list[Tensor]
    is_text: bool
    ratio: float  # Of the group's rate to that of its model's other weights.


def parameter_groups(parameters: dict[str, Tensor], lora: LoraSpec) -> list[ParameterGroup]:
    """The first group has the denoiser's weights that train at the plain rate."""
    plus_ratio = lora.plus_ratio or 1
    members: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, weight in parameters.items():
        is_plus = plus_ratio != 1 and UP_MATRIX in name.split(".")
        members.setdefault((name.startswith(TEXT_ENCODER), is_plus), []).append(weight)
    return [
        ParameterGroup(members[is_text, is_plus], is_text, plus_ratio if is_plus else 1)
        for is_text, is_plus in sorted(members)
    ]
