"""Identifies the contents of a single-file checkpoint from the names and shapes of its tensors."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tunerd_proto.v1 import ObjectiveSpec
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.family_facts import T5, FamilyFacts, Shapes
from tunerd_trainer.problems import refusal

DENOISER_PREFIXES, VAE_PREFIXES = ("model.diffusion_model.", "diffusion_model."), ("first_stage_model.", "vae.")
TEXT_PREFIX = "text_encoders."
# ComfyUI stores a layer's fp8 weight beside one of these, which it is to be multiplied by.
SCALE = re.compile(r"\.(scale_weight|weight_scale)$")
# ComfyUI's markers and its scales for the inputs. None of them changes a weight.
NOT_WEIGHTS = re.compile(r"(^|\.)(scaled_fp8|scale_input|input_scale|comfy_quant)$")
# Keys of other quantizations. The loaders ignore them, so such weights would load wrongly with no error.
OTHER_QUANTIZATION = re.compile(r"\.(absmax|quant_state\.\w+|weight_scale_\w+|pre_quant_scale|wscales|qweight)$")

# diffusers recognizes SDXL's first CLIP only together with the second, and never recognizes an older file's CLIP.
FIRST_CLIP = re.compile(r"^(cond_stage_model|conditioner\.embedders\.0)\.transformer\.(text_model\.)?")
# One tied weight. ComfyUI and others save it once, and diffusers needs it under both names.
T5_EMBEDDING = (f"{T5}shared.weight", f"{T5}encoder.embed_tokens.weight")


@dataclass(frozen=True)
class Contents:
    family: FamilyFacts
    parts: list[str]
    has_unread_parts: bool  # A VAE or a text encoder, under names that diffusers cannot convert.
    denoiser_numbers: int  # The denoiser's parameter count.
    base: str
    objective: ObjectiveSpec  # As implied by marker tensors and the header's metadata.


def contents_of(
    label: str, shapes: Shapes, metadata: Mapping[str, str] = {}, dtypes: Mapping[str, str] = {}
) -> Contents:
    if other := next((key for key in shapes if _is_other_quantization(key, shapes, dtypes)), None):
        reason = f"{label} is quantized in a format other than fp8 with a scale for each layer or row (see {other})."
        fix = "Give the unquantized or the fp8 file, and set model.quantization."
        raise refusal("FAMILY_UNSUPPORTED", reason, fix, field="model.path")
    if any(key.startswith("edm_") for key in shapes):
        reason = f"{label} was trained with the EDM objective, which tunerd does not support."
        raise refusal("FAMILY_UNSUPPORTED", reason, "Use another base model.", field="model.path")
    for family in FAMILIES.values():
        denoiser = {without_prefix(key): shapes[key] for key in keys_of(family, family.denoiser, shapes)}
        if (form := family.single_file) and any(marker in denoiser for marker in form.markers):
            readable = (family.denoiser, *(["vae"] if form.reads_vae else []), *form.text_prefixes)
            parts = {part: keys for part in readable if (keys := keys_of(family, part, shapes))}
            read = {key for keys in parts.values() for key in keys}
            has_unread_parts = any(
                key.startswith((TEXT_PREFIX, *VAE_PREFIXES))
                for key in shapes.keys() - read
                if not key.endswith("logit_scale")
            )
            prediction = "" if family.flow else str(metadata.get("modelspec.prediction_type", "")).lower()
            is_v = "v_pred" in shapes or prediction in ("v", "v_prediction")
            objective = ObjectiveSpec(prediction="v" if is_v else "", zero_terminal_snr="ztsnr" in shapes or None)
            numbers = sum(
                math.prod(shape) for key, shape in denoiser.items() if is_weight(key) and key not in form.unused_keys
            )
            return Contents(family, list(parts), has_unread_parts, numbers, form.base(denoiser), objective)
    names = ", ".join(family.name for family in FAMILIES.values() if family.single_file)
    fix = "If the file is a LoRA, give it as lora.init. If it is a VAE, give it as model.vae."
    reason = f"{label} is not a checkpoint of one of these families: {names}."
    raise refusal("FAMILY_UNSUPPORTED", reason, fix, field="model.path")


def keys_of(family: FamilyFacts, part: str, keys: Iterable[str]) -> list[str]:
    """The keys that belong to `part`. A denoiser or a VAE that is alone in its file may have no prefix."""
    keys = list(keys)

    def starting(*prefixes: str) -> list[str]:
        return [key for key in keys if key.startswith(prefixes)]

    text = family.single_file.text_prefixes if family.single_file else {}
    if part == "vae":
        return starting(*VAE_PREFIXES) or starting("encoder.", "decoder.", "quant_conv.", "post_quant_conv.")
    if part == family.denoiser:
        others = (*VAE_PREFIXES, TEXT_PREFIX, *text.values())
        return starting(*DENOISER_PREFIXES) or [key for key in keys if not key.startswith(others)]
    return starting(text[part])


def without_prefix(key: str) -> str:
    return next((key.removeprefix(prefix) for prefix in DENOISER_PREFIXES if key.startswith(prefix)), key)


def is_weight(key: str) -> bool:
    return not SCALE.search(key) and not NOT_WEIGHTS.search(key)


def _is_other_quantization(key: str, shapes: Shapes, dtypes: Mapping[str, str]) -> bool:
    if not SCALE.search(key):
        return bool(OTHER_QUANTIZATION.search(key))
    weight = SCALE.sub(".weight", key)
    is_plain_scale = math.prod(shapes[key]) == 1 or list(shapes[key]) == [*shapes.get(weight, ())[:1], 1]
    return not (
        is_plain_scale and dtypes.get(weight, "").startswith(("F", "BF")) and dtypes[key] in ("F32", "BF16", "F16")
    )


def stock_diffusers_reads(keys: Collection[str]) -> bool:
    """Given one part's keys. False for scaled fp8, and for an older file's CLIP and ComfyUI's T5."""
    is_old_clip = any((match := FIRST_CLIP.match(key)) and not match[2] for key in keys)
    return not is_old_clip and not any(map(SCALE.search, keys)) and sum(name in keys for name in T5_EMBEDDING) != 1


def for_diffusers(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """A CLIP's or a VAE's tensors, under the names that diffusers' converters expect."""
    return {FIRST_CLIP.sub("cond_stage_model.transformer.text_model.", key): each for key, each in tensors.items()}
