"""Writes a LoRA or a DoRA with the key names that diffusers, PEFT or ComfyUI expect."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import diffusers
import peft
import torch
from torch import Tensor

from tunerd_proto.v1 import LoraSpec, RunSpec
from tunerd_trainer.core.buckets import sizes_for
from tunerd_trainer.core.tensor_files import write_tensors
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.methods.targets import is_text_layer

LORA_FILE, COMFYUI_FILE = "pytorch_lora_weights.safetensors", "pytorch_lora_weights_comfyui.safetensors"
PEFT_FILE = "adapter_model.safetensors"
KOHYA_ENDINGS = {"lora_A": "lora_down.weight", "lora_B": "lora_up.weight", "lora_magnitude_vector": "dora_scale"}

Cast = Callable[[str, Tensor], Tensor]


def write_adapter(
    trained: Mapping[str, Tensor], cast: Cast, spec: RunSpec, layout: Layout, step: int, format: str, target: Path
) -> None:
    """`trained` has PEFT's names, such as `LAYER.lora_A.weight`. `spec` is the one that was in force at `step`."""
    family, metadata = layout.family, _metadata(spec, layout, step)
    alpha = plain_alpha(spec.lora)
    for file, keys in _key_formats(format, spec.method, family, trained).items():
        if keys == "kohya":
            tensors = _with_kohya_keys(trained, cast, family, alpha)
        else:
            prefix = "base_model.model" if keys == "peft" else family.denoiser
            tensors = _with_diffusers_keys(trained, cast, prefix, alpha / spec.lora.rank)
        metadata["ss_network_alpha"] = f"{alpha if keys == 'kohya' else spec.lora.rank:g}"
        write_tensors(target / file, tensors, lambda name, tensor: tensor, metadata)
        if keys == "peft":
            peft_config(spec, spec.lora.rank, {name.rsplit(".", 2)[0] for name in trained}).save_pretrained(target)


def _key_formats(format: str, method: str, family: FamilyFacts, names: Collection[str]) -> dict[str, str]:
    """Maps each file to write to its key format."""
    if not pipeline_loads_loras(family):
        return {LORA_FILE: "diffusers", PEFT_FILE: "peft"}
    if format != "auto" or not family.web_uis:
        return {LORA_FILE: "kohya" if format == "kohya" else "diffusers"}
    if method == "lora" and family.web_uis.reads_diffusers_keys:
        return {LORA_FILE: "diffusers"}
    if method == "lora" and not any(name.startswith(family.web_uis.unconverted_layers) for name in names):
        return {LORA_FILE: "kohya"}
    return {LORA_FILE: "diffusers", COMFYUI_FILE: "kohya"}  # The two differ in the name and shape of a DoRA's scales.


def _with_diffusers_keys(trained: Mapping[str, Tensor], cast: Cast, prefix: str, scale: float) -> dict[str, Tensor]:
    """The scale is multiplied in, since loaders that find no alpha take it to be the rank."""
    scaled = ((name, tensor.float() * scale if ".lora_B." in name else tensor) for name, tensor in trained.items())
    return {_dotted(name.replace("_vector.weight", "_vector"), prefix): cast(name, tensor) for name, tensor in scaled}


def _dotted(name: str, denoiser: str) -> str:
    """transformers 5 dropped `text_model.` from some CLIP models' names, but files still have it."""
    return re.sub(r"\.(text_model\.)?", ".text_model.", name, count=1) if is_text_layer(name) else f"{denoiser}.{name}"


def kohya_key(layer: str, family: FamilyFacts) -> str:
    """Where ComfyUI does not know kohya's names for the layers, it gets diffusers' names with kohya's endings."""
    dotted = _dotted(layer, family.denoiser)
    part, _, rest = dotted.partition(".")
    if is_text_layer(layer):
        part = f"te{family.text_encoders.index(part) + 1}" if family.text_encoder_count > 1 else "te"
    return f"lora_{part}_{rest.replace('.', '_')}" if family.web_uis and family.web_uis.reads_kohya_keys else dotted


def _with_kohya_keys(trained: Mapping[str, Tensor], cast: Cast, family: FamilyFacts, alpha: float) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in trained.items():
        layer, kind, _ = name.rsplit(".", 2)
        key = kohya_key(layer, family)
        # A DoRA's scales are (out, 1, ...), which is how ComfyUI knows that they are the rows' magnitudes.
        shape = (-1, *[1] * (trained[f"{layer}.lora_B.weight"].ndim - 1)) if "magnitude" in kind else tensor.shape
        tensors[f"{key}.{KOHYA_ENDINGS[kind]}"] = cast(name, tensor.reshape(shape))
        tensors[f"{key}.alpha"] = torch.tensor(alpha, dtype=torch.float32)
    return tensors


def _metadata(spec: RunSpec, layout: Layout, step: int) -> dict[str, str]:
    """Stability AI's model spec and kohya's keys, which tell programs what an adapter is for. Contains no path."""
    base = spec.model.path if spec.model.revision else PurePosixPath(spec.model.path).name
    metadata = {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{layout.family.name}/lora",
        "modelspec.implementation": "diffusers",
        "modelspec.title": f"A fine-tune of {base}",
        "modelspec.resolution": str(sizes_for(spec.validation.resolution, layout.canvas)[0]),
        "modelspec.trigger_phrase": ", ".join(dict.fromkeys(each.trigger for each in spec.datasets if each.trigger)),
        "modelspec.prediction_type": spec.objective.prediction,
        "ss_sd_model_name": base,
        "ss_steps": str(step),
        "ss_network_dim": str(spec.lora.rank),
        "ss_clip_skip": str(spec.model.clip_skip or ""),
    }
    if layout.family.web_uis:
        architecture, version = layout.family.web_uis.tags(layout.denoiser)
        metadata["modelspec.architecture"], metadata["ss_base_model_version"] = f"{architecture}/lora", version
        metadata["ss_v2"] = str(version.startswith("sd_v2"))
    return {key: value for key, value in metadata.items() if value}


def plain_alpha(lora: LoraSpec) -> float:
    """The alpha for which alpha / rank is the adapter's scale, as loaders that know no rsLoRA take it to be."""
    return lora.alpha * lora.rank**0.5 if lora.rslora else lora.alpha


def peft_config(spec: RunSpec, alpha: float, layers: Collection[str]) -> Any:
    lora, is_dora = spec.lora, spec.method == "dora"
    return peft.LoraConfig(
        r=lora.rank, lora_alpha=alpha, target_modules=sorted(layers), lora_dropout=lora.dropout, use_dora=is_dora
    )


def pipeline_loads_loras(family: FamilyFacts) -> bool:
    return hasattr(getattr(diffusers, family.pipeline, None), "load_lora_weights")
