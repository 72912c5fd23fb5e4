"""Writes an adapter with the key names that diffusers, PEFT or ComfyUI expect."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import diffusers
import peft
import torch
from torch import Tensor

from tunerd_proto.v1 import LoraSpec, RunSpec
from tunerd_trainer.core.buckets import sizes_for
from tunerd_trainer.core.tensor_files import write_tensors
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.lora_contents import column_dora_problem
from tunerd_trainer.models.methods.targets import is_text_layer
from tunerd_trainer.models.modules import SECOND_EXPERT
from tunerd_trainer.problems import ProblemError

LORA_STEM = "pytorch_lora_weights"
PEFT_FILE = "adapter_model.safetensors"
KOHYA_ENDINGS = {"lora_A": "lora_down.weight", "lora_B": "lora_up.weight", "lora_magnitude_vector": "dora_scale"}
TEXT_PROJECTION = ".text_projection."

Cast = Callable[[str, Tensor], Tensor]


class AdapterFiles(NamedTuple):
    """The names of one denoiser's files. Most adapters need only the first."""

    main: str
    comfyui: str

    @classmethod
    def of(cls, stem: str) -> "AdapterFiles":
        return cls(f"{stem}.safetensors", f"{stem}_comfyui.safetensors")


def adapter_files(layout: Layout) -> list[AdapterFiles]:
    """For each denoiser that is trained. An expert's files are named after it."""
    stems = [f"{LORA_STEM}_{each.name.replace('-', '_')}" for each in layout.experts] or [LORA_STEM]
    return list(map(AdapterFiles.of, stems))


def write_adapter(
    trained: Mapping[str, Tensor],
    cast: Cast,
    spec: RunSpec,
    layout: Layout,
    step: int,
    format: str,
    target: Path,
    files: AdapterFiles,
) -> None:
    """`trained` has PEFT's names, such as `LAYER.lora_A.weight`. `spec` is the one that was in force at `step`."""
    family, metadata, alpha = layout.family, _metadata(spec, layout, step), plain_alpha(spec.lora)
    for file, keys in _key_formats(format, spec.method, family, trained, files).items():
        if keys == "kohya":
            tensors = _with_kohya_keys(trained, cast, family, alpha)
        elif keys == "original":
            parts = ((name.partition(".lora_"), tensor) for name, tensor in trained.items())
            renamed = {_renamed(layer, family) + "".join(ending): tensor for (layer, *ending), tensor in parts}
            tensors = _with_diffusers_keys(renamed, cast, "diffusion_model", alpha / spec.lora.rank)
        else:
            prefix = "base_model.model" if keys == "peft" else diffusers_prefix(family.denoiser, family)
            tensors = _with_diffusers_keys(trained, cast, prefix, alpha / spec.lora.rank)
        metadata["ss_network_alpha"] = f"{alpha if keys == 'kohya' else spec.lora.rank:g}"
        write_tensors(target / file, tensors, lambda name, tensor: tensor, metadata)
        if keys == "peft":
            peft_config(spec, spec.lora.rank, {name.rsplit(".", 2)[0] for name in trained}).save_pretrained(target)


def _key_formats(
    format: str, method: str, family: FamilyFacts, names: Collection[str], files: AdapterFiles
) -> dict[str, str]:
    """Maps each file to write to its key format."""
    if format == "kohya":
        return {files.main: "kohya"}
    if any(name.endswith(".dora_scale") for name in names):  # diffusers would load it without its magnitudes.
        if format == "diffusers":
            raise ProblemError([column_dora_problem()])
        return {files.comfyui: "kohya"}
    if not pipeline_loads_loras(family) and method != "lokr":
        return {files.main: "diffusers", PEFT_FILE: "peft"}
    if format == "diffusers" or not (web_uis := family.web_uis):
        return {files.main: "diffusers"}
    if web_uis.export_names and method == "lora":
        if web_uis.export_names.diffusers_converts({name.rsplit(".", 2)[0] for name in names}):
            return {files.main: "original"}
    elif method != "dora" and web_uis.reads_diffusers_keys:
        if not any(TEXT_PROJECTION in name for name in names):  # ComfyUI knows that layer only by kohya's name.
            return {files.main: "diffusers"}
    elif method != "dora" and not any(name.startswith(web_uis.unconverted_layers) for name in names):
        return {files.main: "kohya"}
    return {files.main: "diffusers", files.comfyui: "kohya"}  # The two differ in the name and shape of a DoRA's scales.


def _with_diffusers_keys(trained: Mapping[str, Tensor], cast: Cast, prefix: str, scale: float) -> dict[str, Tensor]:
    """The scale is multiplied in, since loaders that find no alpha take it to be the rank."""
    tensors = {}
    for name, tensor in trained.items():
        # diffusers' loader wants a DoRA's magnitudes without `.weight`, and transformers' loader with it.
        key = _text_key(name) if is_text_layer(name) else f"{prefix}.{name.replace('_vector.weight', '_vector')}"
        is_up = name.endswith((".lora_B.weight", ".lokr_w2_a"))
        tensors[key] = cast(name, tensor.float() * scale if is_up else tensor)
    return tensors


def _with_kohya_keys(trained: Mapping[str, Tensor], cast: Cast, family: FamilyFacts, alpha: float) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in trained.items():
        layer, _, kind = name.removesuffix(".weight").rpartition(".")
        part, _, rest = (
            _text_key(layer) if is_text_layer(layer) else f"{family.denoiser}.{_renamed(layer, family)}"
        ).partition(".")
        prefix = kohya_prefix(part, family)
        key = f"{prefix}.{rest}" if prefix == part else f"{prefix}_{rest.replace('.', '_')}"
        # A DoRA's scales are (out, 1, ...), which is how ComfyUI knows that they are the rows' magnitudes.
        shape = (-1, *[1] * (trained[f"{layer}.lora_B.weight"].ndim - 1)) if "magnitude" in kind else tensor.shape
        tensors[f"{key}.{KOHYA_ENDINGS.get(kind, kind)}"] = cast(name, tensor.reshape(shape))
        tensors[f"{key}.alpha"] = torch.tensor(alpha, dtype=torch.float32)
    return tensors


def diffusers_prefix(part: str, family: FamilyFacts) -> str:
    """diffusers loads a second expert's file by the keys of the first."""
    return "transformer" if part == SECOND_EXPERT else part


def kohya_prefix(part: str, family: FamilyFacts) -> str:
    """Where ComfyUI does not know kohya's names for the layers, it gets diffusers' names with kohya's endings."""
    if part != family.denoiser:
        return f"lora_te{family.text_encoders.index(part) + 1}" if family.text_encoder_count > 1 else "lora_te"
    if family.web_uis and family.web_uis.export_names:
        return "lora_unet"
    return f"lora_{part}" if family.web_uis and family.web_uis.reads_kohya_keys else part


def renaming_rules(family: FamilyFacts) -> Mapping[str, str]:
    return family.web_uis.export_names.rules if family.web_uis and family.web_uis.export_names else {}


def _renamed(layer: str, family: FamilyFacts) -> str:
    """The name under which ComfyUI knows one of the denoiser's layers."""
    for pattern, original in renaming_rules(family).items():
        layer = re.sub(pattern, original, layer)
    return layer


def _text_key(name: str) -> str:
    """transformers 5 dropped `text_model.` from some CLIP models' names, but the files' readers still expect it."""
    return re.sub(r"\.(text_model\.)?encoder\.", ".text_model.encoder.", name)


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
