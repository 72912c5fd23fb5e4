"""An adapter's part of the model card: which file is for which program, and the code that loads it in diffusers."""

from collections.abc import Collection
from dataclasses import replace

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.methods.lora_export import (
    AdapterFiles,
    adapter_files,
    diffusers_prefix,
    kohya_prefix,
    pipeline_loads_loras,
    renaming_rules,
)
from tunerd_trainer.models.methods.method import CardText
from tunerd_trainer.models.modules import SECOND_EXPERT

MERGING = """\
# load_lora_weights does not take every {kind}, so this merges it into the weights. `folder` must be on disk.
def flat(name):
    return name.replace(".", "_").replace("text_model_", "")

tensors = safetensors.torch.load_file(f"{{folder}}/{file}")
tensors = {{flat(key): tensor.float() for key, tensor in tensors.items()}}
for prefix, network in {{{networks}}}.items():
    for name, layer in network.named_modules(prefix=prefix):
        key = flat(name)"""
LOKR = """\
        if (small := tensors.get(f"{key}_lokr_w1")) is not None:
            if (large := tensors.get(f"{key}_lokr_w2")) is None:
                up, down = tensors[f"{key}_lokr_w2_a"], tensors[f"{key}_lokr_w2_b"]
                large = tensors.get(f"{key}_alpha", len(down)) / len(down) * up @ down
            layer.weight.data += torch.kron(small, large.flatten(1)).view_as(layer.weight)"""
COLUMN_DORA = """\
        if (magnitude := tensors.get(f"{key}_dora_scale")) is not None:
            up, down = (tensors[f"{key}_lora_{side}_weight"].flatten(1) for side in ("up", "down"))
            weight = layer.weight.data + (tensors[f"{key}_alpha"] / len(down) * up @ down).view_as(layer.weight)
            norms = weight.transpose(0, 1).flatten(1).norm(dim=1).view_as(magnitude)
            layer.weight.data.copy_(weight * magnitude / norms)"""


def adapter_card(title: str, spec: RunSpec, layout: Layout, format: str, files: Collection[str]) -> CardText:
    family, advice, own = layout.family, "", adapter_files(layout)
    if family.web_uis and format != "diffusers":
        others = ", Forge or AUTOMATIC1111" if family.web_uis.in_automatic1111 and spec.method != "dora" else ""
        place = f"in the LoRA folder of ComfyUI{others}" + (", for the expert in its name" if layout.experts else "")
        main, comfyui = (
            " and ".join(f"`{name}`" for name in names if name in files) for names in zip(*own, strict=True)
        )
        advice = f"Put {comfyui or main} {place}{'.' if format == 'kohya' else ', or use diffusers:'}"
        if main and comfyui:
            advice = f"Put {comfyui} {place}. {main} {'are' if own[1:] else 'is'} for diffusers alone:"
    denoisers = zip(layout.denoisers, own, strict=True)
    lines = [line for part, names in denoisers for line in _loading(spec, layout, part, names, format, files)]
    return CardText(title, advice, loading=lines)


def _loading(
    spec: RunSpec, layout: Layout, part: str, own: AdapterFiles, format: str, files: Collection[str]
) -> list[str]:
    """The code that loads the adapter of the denoiser `part`."""
    family = replace(layout.family, denoiser=part)
    if own.main not in files:
        return _merging(spec, family, "DoRA", own.comfyui, COLUMN_DORA, has_kohya_keys=True)
    if spec.method == "lokr":
        is_for_comfyui = format == "auto" and own.comfyui not in files
        has_kohya_keys = bool(is_for_comfyui and family.web_uis and not family.web_uis.reads_diffusers_keys)
        return _merging(spec, family, "LoKr", own.main, LOKR, has_kohya_keys=has_kohya_keys)
    if not pipeline_loads_loras(family):
        return ["# This pipeline has no load_lora_weights.", f"peft.PeftModel.from_pretrained(pipeline.{part}, folder)"]
    into = f", load_into_{part}=True" if part == SECOND_EXPERT else ""
    return [f'pipeline.load_lora_weights(folder, weight_name="{own.main}"{into})']


def _merging(spec: RunSpec, family: FamilyFacts, kind: str, file: str, body: str, *, has_kohya_keys: bool) -> list[str]:
    parts = (family.denoiser, *(family.clip_encoders if spec.lora.text_encoders else ()))
    prefixes = {part: (kohya_prefix if has_kohya_keys else diffusers_prefix)(part, family) for part in parts}
    networks = ", ".join(f'"{prefix}": pipeline.{part}' for part, prefix in prefixes.items())
    *start, key = MERGING.format(kind=kind, file=file, networks=networks).splitlines()
    rules = renaming_rules(family) if has_kohya_keys else {}
    renaming = (f'        name = re.sub(r"{pattern}", "{original}", name)' for pattern, original in rules.items())
    return [*start, *renaming, key, *body.splitlines()]
