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

DENOISER_PREFIX, VAE_PREFIXES = "model.diffusion_model.", ("first_stage_model.", "vae.")
# Keys of quantization scales. The loaders ignore them, so such weights would load wrongly with no error.
SCALES = re.compile(r"\.(scale_weight|weight_scale|absmax|quant_state\.\w+)$")

# diffusers recognizes SDXL's first CLIP only together with the second, and never recognizes an older file's CLIP.
FIRST_CLIP = re.compile(r"^(cond_stage_model|conditioner\.embedders\.0)\.transformer\.(text_model\.)?")
# One tied weight. ComfyUI and others save it once, and diffusers needs it under both names.
T5_EMBEDDING = (f"{T5}shared.weight", f"{T5}encoder.embed_tokens.weight")


@dataclass(frozen=True)
class Contents:
    family: FamilyFacts
    parts: list[str]
    denoiser_numbers: int  # The denoiser's parameter count.
    base: str
    objective: ObjectiveSpec  # As implied by marker tensors and the header's metadata.


def contents_of(label: str, shapes: Shapes, metadata: Mapping[str, str] = {}) -> Contents:
    if any(map(SCALES.search, shapes)):
        fix = "Give the unquantized file, and set model.quantization."
        raise refusal("FAMILY_UNSUPPORTED", f"{label} is quantized with scales.", fix, field="model.path")
    if any(key.startswith("edm_") for key in shapes):
        reason = f"{label} was trained with the EDM objective, which tunerd does not support."
        raise refusal("FAMILY_UNSUPPORTED", reason, "Use another base model.", field="model.path")
    for family in FAMILIES.values():
        denoiser = {key.removeprefix(DENOISER_PREFIX): shapes[key] for key in keys_of(family, family.denoiser, shapes)}
        if family.single_file and family.single_file.marker in denoiser:
            parts = [part for part in (family.denoiser, "vae", *family.text_encoders) if keys_of(family, part, shapes)]
            prediction = "" if family.flow else str(metadata.get("modelspec.prediction_type", "")).lower()
            is_v = "v_pred" in shapes or prediction in ("v", "v_prediction")
            objective = ObjectiveSpec(prediction="v" if is_v else "", zero_terminal_snr="ztsnr" in shapes or None)
            numbers = sum(map(math.prod, denoiser.values()))
            return Contents(family, parts, numbers, family.single_file.base(denoiser), objective)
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
        return starting(DENOISER_PREFIX) or [key for key in keys if not key.startswith((*VAE_PREFIXES, *text.values()))]
    return starting(text[part])


def stock_diffusers_reads(keys: Collection[str]) -> bool:
    """Given one part's keys. False for an older file's CLIP and for ComfyUI's T5, which `for_diffusers` fixes."""
    is_old_clip = any((match := FIRST_CLIP.match(key)) and not match[2] for key in keys)
    return not is_old_clip and sum(name in keys for name in T5_EMBEDDING) != 1


def for_diffusers(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """One part's tensors, under the names that diffusers' converters expect."""
    named = {FIRST_CLIP.sub("cond_stage_model.transformer.text_model.", key): each for key, each in tensors.items()}
    tied = {name: named[stored] for stored in T5_EMBEDDING if stored in named for name in T5_EMBEDDING}
    return tied | named
