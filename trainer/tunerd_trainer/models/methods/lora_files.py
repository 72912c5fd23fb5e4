"""Reads `lora.init` or `model.assistant_lora`, in any of the usual key formats: diffusers', PEFT's or kohya's."""

import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

import diffusers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tunerd_trainer.core.imports import no_warnings
from tunerd_trainer.models.layout import LORA_FILES, TEXT_PREFIXES
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.problems import ProblemError, refusal

PREFIX = re.compile(r"^(base_model\.model\.|diffusion_model\.)?((lora_)?(unet|transformer(?!_blocks)|dit_model)[._])?")
HEADER_KEY = "lora_adapter_metadata"
KEY_ENDINGS = {
    "down": r"(\.lora_A|[._]lora[._]down)(\.default)?\.weight",
    "up": r"(\.lora_B|[._]lora[._]up)(\.default)?\.weight",
    "magnitude": r"\.lora_magnitude_vector(\.default)?(\.weight)?",
    "alpha": r"\.alpha",
}
# Layer names from the original code bases, which only diffusers' converters know.
ORIGINAL_NAMES = re.compile(r"(input|output|double|single)_blocks|middle_block|^diffusion_model\.")


class Factors(NamedTuple):
    """The layer's weight gains `up @ down`."""

    down: Tensor
    up: Tensor
    magnitude: Tensor | None = None


def read_lora(model: BaseModel, denoiser: Any, key: str) -> dict[str, Factors]:
    """Returns the factors of the spec's `key`, by denoiser layer name. The file's text encoder weights are ignored."""
    path = model.path(LORA_FILES[key][0])
    try:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if not name.startswith(TEXT_PREFIXES)]  # noqa: SIM118
            tensors, metadata = {name: file.get_tensor(name).float() for name in names}, file.metadata() or {}
        if not_finite := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            reason = f"{path} has weights that are not finite, such as {not_finite[0]}."
            raise refusal("NOT_FINITE", reason, "Give a file from before its training diverged.", field=key)
        found, settings = _by_layer(tensors), _peft_settings(metadata, model, key)
        for factors in found.values():  # In place, so that the converter needs no alpha.
            rank = len(factors["down"])
            factors["up"].mul_(factors.pop("alpha") / rank if "alpha" in factors else _scale_in(settings, rank))
        layers = {_flat_name(name): (name, each) for name, each in denoiser.named_modules() if hasattr(each, "weight")}
        if any(map(ORIGINAL_NAMES.search, tensors)) and found.keys() - layers.keys():
            scaled = {name: tensor for name, tensor in tensors.items() if not name.endswith(".alpha")}
            with no_warnings():
                loader = getattr(diffusers, model.layout.family.pipeline).lora_state_dict
                converted = loader(scaled, unet_config=denoiser.config)
            found = _by_layer(converted[0] if isinstance(converted, tuple) else converted)
        if not found:
            raise ValueError("it has no weights for the denoiser")
        return dict(_matched(flat, Factors(**factors), layers) for flat, factors in found.items())
    except KeyError as error:
        raise unusable_lora(model, key, f"one of its layers has no {error} weights") from error
    except (OSError, ValueError, TypeError, AttributeError, AssertionError, SafetensorError) as error:
        raise unusable_lora(model, key, str(error)[:300] or "it is for another model") from error


def _by_layer(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        matches = [(kind, match) for kind, ending in KEY_ENDINGS.items() if (match := re.search(f"{ending}$", name))]
        if not matches:
            raise ValueError(f"{name} is not part of a plain LoRA")
        ((kind, match),) = matches
        found[_flat_name(PREFIX.sub("", name[: match.start()]))][kind] = tensor
    return found


def _flat_name(name: str) -> str:
    return re.sub(r"(?<=to_out)_0$|_processor", "", name.replace(".", "_"))


def _peft_settings(metadata: dict[str, str], model: BaseModel, key: str) -> dict[str, Any]:
    """PEFT keeps the adapter's config beside the file, and diffusers may keep it in the header."""
    beside, prefix = LORA_FILES[key][1], model.layout.family.denoiser
    config = json.loads(
        model.path(beside).read_text() if beside in model.layout.files else metadata.get(HEADER_KEY, "{}")
    )
    return {name.removeprefix(f"{prefix}."): value for name, value in config.items()}


def _scale_in(settings: dict[str, Any], rank: int) -> float:
    if settings.get("alpha_pattern"):
        raise ValueError("its layers differ in their alpha")
    return float(settings.get("lora_alpha", rank) / (rank**0.5 if settings.get("use_rslora") else rank))


def _matched(flat: str, factors: Factors, layers: dict[str, tuple[str, Any]]) -> tuple[str, Factors]:
    if flat not in layers:
        raise ValueError(f"this model has no layer {flat}")
    name, layer = layers[flat]
    shape, rank = layer.weight.shape, len(factors.down)
    if (len(factors.up), factors.up[0].numel(), factors.down[0].numel()) != (shape[0], rank, shape[1:].numel()):
        raise ValueError(f"its {name} differs in shape from this model's")
    up = factors.up.reshape(shape[0], rank, *[1] * (len(shape) - 2))  # A 1 x 1 convolution may be stored as linear.
    return name, Factors(factors.down.reshape(rank, *shape[1:]), up, factors.magnitude)


def unusable_lora(model: BaseModel, key: str, why: str) -> ProblemError:
    reason = f"{model.path(LORA_FILES[key][0]).name} cannot be used as {key}: {why.rstrip('.')}."
    return refusal("LORA_MISMATCH", reason, "Give a LoRA that was trained for this model.", field=key)
