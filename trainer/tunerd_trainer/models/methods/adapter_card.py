"""An adapter's part of the model card: which file is for which program, and the code that loads it in diffusers."""

from collections.abc import Collection

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.methods.lora_export import COMFYUI_FILE, LORA_FILE, kohya_prefix, pipeline_loads_loras
from tunerd_trainer.models.methods.method import CardText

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


def adapter_card(title: str, spec: RunSpec, family: FamilyFacts, format: str, files: Collection[str]) -> CardText:
    advice = ""
    if family.web_uis and format != "diffusers":
        others = ", Forge or AUTOMATIC1111" if family.web_uis.in_automatic1111 and spec.method != "dora" else ""
        place = f"in the LoRA folder of ComfyUI{others}"
        file = COMFYUI_FILE if COMFYUI_FILE in files else LORA_FILE
        advice = f"Put `{file}` {place}{'.' if format == 'kohya' else ', or use diffusers:'}"
        if COMFYUI_FILE in files and LORA_FILE in files:
            advice = f"Put `{COMFYUI_FILE}` {place}. `{LORA_FILE}` is for diffusers alone:"
    return CardText(title, advice, loading=_loading(spec, family, format, files))


def _loading(spec: RunSpec, family: FamilyFacts, format: str, files: Collection[str]) -> list[str]:
    if LORA_FILE not in files:
        return _merging(spec, family, "DoRA", COMFYUI_FILE, COLUMN_DORA, has_kohya_keys=True)
    if spec.method == "lokr":
        is_for_comfyui = format == "auto" and COMFYUI_FILE not in files
        has_kohya_keys = bool(is_for_comfyui and family.web_uis and not family.web_uis.reads_diffusers_keys)
        return _merging(spec, family, "LoKr", LORA_FILE, LOKR, has_kohya_keys=has_kohya_keys)
    if not pipeline_loads_loras(family):
        line = f"peft.PeftModel.from_pretrained(pipeline.{family.denoiser}, folder)"
        return ["# This pipeline has no load_lora_weights.", line]
    return [f'pipeline.load_lora_weights(folder, weight_name="{LORA_FILE}")']


def _merging(spec: RunSpec, family: FamilyFacts, kind: str, file: str, body: str, *, has_kohya_keys: bool) -> list[str]:
    parts = (family.denoiser, *(family.clip_encoders if spec.lora.text_encoders else ()))
    prefixes = {part: kohya_prefix(part, family) if has_kohya_keys else part for part in parts}
    networks = ", ".join(f'"{prefix}": pipeline.{part}' for part, prefix in prefixes.items())
    return [*MERGING.format(kind=kind, file=file, networks=networks).splitlines(), *body.splitlines()]
