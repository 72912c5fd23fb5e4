"""The rules by which ComfyUI and AUTOMATIC1111 take a LoRA's file, restated for a denoiser with diffusers' names."""

import torch
from safetensors import safe_open
from safetensors.torch import load_file

FACTOR_ENDINGS = ((".lora_up.weight", ".lora_down.weight"), (".lora_B.weight", ".lora_A.weight"))


def comfyui_names(family, layer):
    flat = layer.replace(".", "_")
    if family in ("sd3", "flux"):
        return [f"transformer.{layer}", f"lora_transformer_{flat}"]
    # Under `unet.`, it knows attention layers only by the names of diffusers' old attention processors.
    old = layer.replace(".to_", ".processor.to_").replace(".to_out.0", ".to_out")
    return [f"lora_unet_{flat}", old, f"unet.{old}"]


def comfyui_weights(family, denoiser, file):
    """Each patched layer's weight at strength 1, and the keys that ComfyUI would leave unused."""
    tensors, patched = load_file(file), {}
    for layer, module in denoiser.named_modules():
        for name in comfyui_names(family, layer):
            for up, down in (each for each in FACTOR_ENDINGS if name + each[0] in tensors):
                up, down = (tensors.pop(name + ending).float().flatten(1) for ending in (up, down))
                scale = tensors.pop(f"{name}.alpha", len(down)) / len(down)
                weight = module.weight.detach() + scale * (up @ down).view_as(module.weight)
                if (lengths := tensors.pop(f"{name}.dora_scale", None)) is not None:
                    assert len(lengths) == len(weight), "it would be taken for the lengths of the columns"
                    norms = torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)
                    weight *= lengths / norms  # In place, as there, so a scale of another shape raises.
                patched[layer] = weight
    return patched, list(tensors)


def metadata_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def automatic1111_family(file):
    """It lists a file only under base models of this kind."""
    metadata = metadata_of(file)
    if metadata.get("ss_base_model_version", "").startswith("sdxl_"):
        return "sdxl"
    return "sd2" if metadata.get("ss_v2") == "True" else "sd"
