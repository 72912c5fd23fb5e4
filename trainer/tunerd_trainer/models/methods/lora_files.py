"""Reads the weights of `lora.init` or `model.assistant_lora`, and fits them to the model's layers."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tunerd_trainer.models.layout import LORA_FILES
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.lora_contents import MERGE_FIX, FileLayer, Refuse, lora_contents, unusable_lora
from tunerd_trainer.models.lora_names import flat_name
from tunerd_trainer.models.methods.lora_layer import column_norms
from tunerd_trainer.models.methods.targets import Layer, is_text_layer
from tunerd_trainer.problems import refusal

HEADER_KEY = "lora_adapter_metadata"
OTHER_MODEL_FIX = "Give a LoRA that was trained for this model, or set model.path to the model that it was trained for."

Tensors = Mapping[str, Tensor]  # One of the file's layers, by the kind of tensor.


class Factors(NamedTuple):
    """The layer's weight gains `up @ down`. A DoRA then scales its rows, or its columns, to `magnitude`."""

    down: Tensor
    up: Tensor
    magnitude: Tensor | None = None


class Kronecker(NamedTuple):
    """The layer's weight gains the Kronecker product of `small` and `up @ down`, or of `small` and `down` alone."""

    small: Tensor
    down: Tensor
    up: Tensor | None


class LoraFile(NamedTuple):
    stored: Sequence[FileLayer] = ()
    weights: Mapping[str, Any] = {}  # `Factors` or `Kronecker`s, by the name of the model's layer.


def read_lora(model: BaseModel, layers: Mapping[str, Layer], key: str) -> LoraFile:
    """`key` is the spec's. The file's text encoder weights are read only if `layers` include a text encoder's."""
    path = model.path(LORA_FILES[key][0])
    refuse = partial(unusable_lora, path.name, key)
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            stored = lora_contents(shapes, model.layout, refuse, with_text=any(map(is_text_layer, layers))).layers
            tensors = {name: file.get_tensor(name).float() for each in stored for name in each.keys.values()}
            metadata = file.metadata() or {}
        configs = _peft_configs(metadata, model, key)
        scales = [_scale(each, tensors, configs.get(each.place.text_encoder, {})) for each in stored]
    except (OSError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError, SafetensorError) as error:
        raise refuse(f"it or its config is damaged ({str(error)[:200]})", "Save or download it again.") from error
    label = metadata.get("modelspec.architecture") or metadata.get("ss_base_model_version")
    origin = f". Its header says that it is for {label[:80]}" if label else ""
    weights: dict[str, Factors | Kronecker] = {}
    for each, scale, names in zip(stored, scales, _model_names(stored, layers, refuse, origin), strict=True):
        own, bases = {kind: tensors[name] for kind, name in each.keys.items()}, [layers[name].weight for name in names]
        own.pop("alpha", None)  # A full-matrix LoKr's is unused, and often so large that fp16 makes it infinite.
        if not math.isfinite(scale) or not all(tensor.isfinite().all() for tensor in own.values()):
            reason = f"{path} has weights that are not finite, such as those of {each.place.name}."
            raise refusal("NOT_FINITE", reason, "Give a file from before its training diverged.", field=key)
        try:
            split = (
                _kroneckers(each, own, scale, bases, refuse)
                if each.method == "lokr"
                else _factors(each, own, scale, bases)
            )
            weights |= zip(names, split, strict=True)
        except RuntimeError as error:  # From torch, for tensors that cannot take the layer's shape.
            given = " and ".join(str(list(shape)) for shape in each.shapes.values() if shape)
            wanted = [sum(map(len, bases)), *bases[0].shape[1:]]
            why = f"it is for a model of another size: {each.place.name} is {wanted} here, and its weights are {given}"
            raise refuse(why + origin, OTHER_MODEL_FIX) from error
    return LoraFile(stored, weights)


def _model_names(
    stored: Sequence[FileLayer], layers: Mapping[str, Layer], refuse: Refuse, origin: str
) -> list[list[str]]:
    """For each of the file's layers, the model's layers that it adapts."""
    known = {flat_name(name): name for name in layers}
    places = [each.place for each in stored]
    flats = [[f"{place.text_encoder}_{flat}".lstrip("_") for flat in place.layers] for place in places]
    if unknown := [place.name for place, own in zip(places, flats, strict=True) if not known.keys() >= set(own)]:
        why = (
            f"it is for another model: this one lacks {len(unknown)} of its {len(places)} layers, such as {unknown[0]}"
        )
        raise refuse(why + origin, OTHER_MODEL_FIX)
    seen: dict[str, str] = {}
    for place, flat in ((place, flat) for place, own in zip(places, flats, strict=True) for flat in own):
        if flat in seen:
            raise refuse(
                f"it adapts one layer twice, as {seen[flat]} and {place.name}", "Remove one of the two from the file."
            )
        seen[flat] = place.name
    return [[known[flat] for flat in own] for own in flats]


def _peft_configs(metadata: Mapping[str, str], model: BaseModel, key: str) -> dict[str, dict[str, Any]]:
    """By `Place.text_encoder`. PEFT keeps its config beside the file; diffusers may keep each part's in the header."""
    beside = LORA_FILES[key][1]
    text = model.path(beside).read_bytes() if beside in model.layout.files else metadata.get(HEADER_KEY, "{}")
    configs: dict[str, dict[str, Any]] = {}
    for name, value in json.loads(text).items():
        part, _, setting = name.rpartition(".")
        configs.setdefault(part if is_text_layer(part) else "", {})[setting] = value
    return configs


def _scale(layer: FileLayer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> float:
    def setting(patterns: str, default: float) -> float:
        values = config.get(patterns) or {}
        return float(values.get(get_pattern_key(list(values), layer.place.name), default))

    rank = next((layer.shapes[kind][0] for kind in ("down", "w2_b", "w1_b") if kind in layer.keys), 0)
    if "alpha" in layer.keys:  # LyCORIS does not scale a LoKr of two full matrices.
        return tensors[layer.keys["alpha"]].item() / rank if rank else 1
    if layer.method == "lokr":
        return setting("alpha_pattern", config.get("alpha", 1)) / setting("rank_pattern", config.get("r", 1))
    return setting("alpha_pattern", config.get("lora_alpha", rank)) / float(
        rank ** (0.5 if config.get("use_rslora") else 1)
    )


def _factors(layer: FileLayer, own: Tensors, scale: float, bases: list[Tensor]) -> Iterator[Factors]:
    rank, rows, shape = len(own["down"]), [len(base) for base in bases], bases[0].shape
    down = torch.einsum("ab...,bi->ai...", own["mid"], own["down"].flatten(1)) if "mid" in own else own["down"]
    down = down.reshape(rank, *shape[1:])  # A 1 x 1 convolution may be stored as linear, and the other way round.
    ups = _split_rows(layer, own["up"].reshape(sum(rows), rank, *[1] * (len(shape) - 2)) * scale, rows)
    magnitude = own.get("magnitude", own.get("dora_scale"))
    magnitudes: Sequence[Tensor | None] = [None] * len(rows)
    if magnitude is not None and layer.scales_columns:
        # The file normalizes each column over all the layers that diffusers splits it among.
        norms = torch.stack([column_norms(base, down, up, 1) for base, up in zip(bases, ups, strict=True)])
        magnitudes = (magnitude.reshape(shape[1]).to(norms.device) * norms / norms.norm(dim=0)).unbind()
    elif magnitude is not None:
        magnitudes = _split_rows(layer, magnitude.reshape(sum(rows)), rows)
    return (Factors(down, *each) for each in zip(ups, magnitudes, strict=True))


def _kroneckers(
    layer: FileLayer, own: Tensors, scale: float, bases: list[Tensor], refuse: Refuse
) -> Iterator[Kronecker]:
    small = scale * (own["w1"] if "w1" in own else own["w1_a"] @ own["w1_b"])
    down, up = own.get("w2_b", own.get("w2")), own.get("w2_a")
    if "t2" in own:
        down, up = torch.einsum("ab...,ao,bi->oi...", own["t2"], own["w2_a"], own["w2_b"]), None
    assert down is not None
    rows, shape, height = [len(base) for base in bases], bases[0].shape, len(down if up is None else up)
    if (
        len(small) * height != sum(rows)
        or small.shape[1] * down[0].numel() != shape[1:].numel()
        or shape[1] % small.shape[1]
    ):
        raise RuntimeError("The product has another shape.")
    if any(count % height for count in rows) or (layer.place.is_swapped and len(small) % 2):
        why = f"diffusers splits {layer.place.name} into parts, and this LoKr's factors cannot be split alike"
        raise refuse(why, MERGE_FIX)
    parts = _split_rows(layer, small, [count // height for count in rows])
    return (Kronecker(part, down.flatten(1), up) for part in parts)


def _split_rows(layer: FileLayer, tensor: Tensor, rows: list[int]) -> Sequence[Tensor]:
    return torch.split(tensor.roll(len(tensor) // 2, 0) if layer.place.is_swapped else tensor, rows)
