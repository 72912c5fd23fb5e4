"""The rules by which ComfyUI and AUTOMATIC1111 take a LoRA's file, restated for a denoiser with diffusers' names."""

import re

import torch
from safetensors import safe_open
from safetensors.torch import load_file

FACTOR_ENDINGS = ((".lora_up.weight", ".lora_down.weight"), (".lora_B.weight", ".lora_A.weight"))


# For these, ComfyUI knows only the layers in a table of its own: the blocks' linear layers, and the embedders.
FLUX_LAYERS = (
    r"transformer_blocks\.\d+\.(attn\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out)|norm1(_context)?\.linear"
    r"|ff(_context)?\.(net\.0\.proj|net\.2|linear_in|linear_out))"
    r"|single_transformer_blocks\.\d+\.(attn\.(to_[qkv]|to_qkv_mlp_proj|to_out)|proj_mlp|proj_out|norm\.linear)"
    r"|proj_out|x_embedder|context_embedder|norm_out\.linear|time_text_embed\..+"
)
KNOWN_LAYERS = {
    "flux": FLUX_LAYERS,
    "chroma": FLUX_LAYERS,
    "z-image": r"(layers|noise_refiner|context_refiner)\.\d+\.(attention\.to_.+|feed_forward\.w\d|adaLN_modulation\.0)",
    "krea2": r".*blocks\.\d+\.(attn\.to_.+|ff\.(gate|up|down))|img_in|time_mod_proj|(time_embed|txt_in)\.linear_\d"
    r"|text_fusion\.projector|final_layer\.linear",
}


WAN_LAYERS = {
    "attn1.": "self_attn.",
    "attn2.": "cross_attn.",
    "to_out.0": "o",
    "to_": "",
    "net.0.proj": "0",
    "net.2": "2",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "proj_out": "head.head",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
}


def comfyui_names(family, layer):
    if family.startswith("wan"):  # It has no table for Wan, so only the two spellings of its own names work.
        for ours, original in WAN_LAYERS.items():
            layer = layer.replace(ours, original)
        return [f"diffusion_model.{layer}", f"lora_unet_{layer.replace('.', '_')}"]
    flat, kind = layer.replace(".", "_"), "flux" if family.startswith("flux") else family
    if not re.fullmatch(KNOWN_LAYERS.get(kind, ".*"), layer):
        return []
    if kind in ("sd3", "flux", "chroma"):
        return [f"transformer.{layer}", f"lora_transformer_{flat}"]
    if kind in ("z-image", "krea2") or kind.startswith("qwen"):
        return [f"transformer.{layer}", layer, f"lycoris_{flat}"]
    # Under `unet.`, it knows attention layers only by the names of diffusers' old attention processors.
    old = layer.replace(".to_", ".processor.to_").replace(".to_out.0", ".to_out")
    return [f"lora_unet_{flat}", old, f"unet.{old}"]


def comfyui_text_names(part, layer):
    """It has a table of CLIP's attention and MLP layers, under the names that they had before transformers 5."""
    if layer.endswith(".text_projection"):
        return [f"lora_te{2 if part == 'text_encoder_2' else 1}_text_projection"]
    if not (match := re.search(r"encoder\.layers\.\d+\.(mlp\.fc[12]|self_attn\.(q|k|v|out)_proj)$", layer)):
        return []
    prefixes = ["lora_te2"] if part == "text_encoder_2" else ["lora_te", "lora_te1"]
    return [f"{part}.text_model.{match[0]}", *(f"{each}_text_model_{match[0].replace('.', '_')}" for each in prefixes)]


def comfyui_weights(family, denoiser, file, **text_encoders):
    """Each patched layer's weight at strength 1, and the keys that ComfyUI would leave unused."""
    tensors, patched = load_file(file), {}
    layers = [(layer, module, comfyui_names(family, layer)) for layer, module in denoiser.named_modules()]
    for part, encoder in text_encoders.items():
        layers += [(name, each, comfyui_text_names(part, name)) for name, each in encoder.named_modules(prefix=part)]
    for layer, module, names in layers:
        for name in names:
            if (change := _change(name, tensors)) is not None:
                weight = module.weight.detach() + change.view_as(module.weight)
                if (lengths := tensors.pop(f"{name}.dora_scale", None)) is not None:
                    axis = 0 if len(lengths) == len(weight) else 1  # The lengths of the rows, or else of the columns.
                    others = [each for each in range(weight.ndim) if each != axis]
                    # In place, as there, so a scale of another shape raises.
                    weight *= lengths / torch.linalg.vector_norm(weight, dim=others, keepdim=True)
                patched[layer] = weight
    return patched, list(tensors)


def _change(name, tensors):
    """Takes the tensors that it uses out of `tensors`."""

    def product(up, down):
        up, down = (tensors.pop(name + ending).float().flatten(1) for ending in (up, down))
        return tensors.pop(f"{name}.alpha", len(down)) / len(down) * up @ down

    if (small := tensors.pop(f"{name}.lokr_w1", None)) is None:
        return next((product(*each) for each in FACTOR_ENDINGS if name + each[0] in tensors), None)
    if (large := tensors.pop(f"{name}.lokr_w2", None)) is None:
        return torch.kron(small, product(".lokr_w2_a", ".lokr_w2_b"))
    tensors.pop(f"{name}.alpha", None)  # It has no effect on two full matrices.
    return torch.kron(small[..., None, None] if large.ndim == 4 else small, large)


def metadata_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def automatic1111_family(file):
    """It lists a file only under base models of this kind."""
    metadata = metadata_of(file)
    if metadata.get("ss_base_model_version", "").startswith("sdxl_"):
        return "sdxl"
    return "sd2" if metadata.get("ss_v2") == "True" else "sd"
