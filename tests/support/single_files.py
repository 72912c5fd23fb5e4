"""Tiny pipelines as single files, under the names that the original code bases give the weights."""

import re
from collections import defaultdict

import torch
from safetensors.torch import save_file

from tests.support.stock import denoiser_of

RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
# For the tiny UNets, which have one layer in a block.
UNET = {
    r"(?<=resnets\.\d\.)\w+": lambda match: RESNET[match[0]],
    r"^down_blocks\.(\d)\.resnets\.0": lambda match: f"input_blocks.{2 * int(match[1]) + 1}.0",
    r"^down_blocks\.(\d)\.attentions\.0": lambda match: f"input_blocks.{2 * int(match[1]) + 1}.1",
    r"^down_blocks\.0\.downsamplers\.0\.conv": "input_blocks.2.0.op",
    r"^mid_block\.resnets\.(\d)": lambda match: f"middle_block.{2 * int(match[1])}",
    r"^mid_block\.attentions\.0": "middle_block.1",
    r"^up_blocks\.(\d)\.resnets\.(\d)": lambda match: f"output_blocks.{2 * int(match[1]) + int(match[2])}.0",
    r"^up_blocks\.(\d)\.attentions\.(\d)": lambda match: f"output_blocks.{2 * int(match[1]) + int(match[2])}.1",
    r"^up_blocks\.0\.upsamplers\.0": "output_blocks.1.2",
    r"^time_embedding\.linear_(\d)": lambda match: f"time_embed.{2 * int(match[1]) - 2}",
    r"^add_embedding\.linear_(\d)": lambda match: f"label_emb.0.{2 * int(match[1]) - 2}",
    "^conv_in": "input_blocks.0.0",
    "^conv_norm_out": "out.0",
    "^conv_out": "out.2",
}
VAE = {
    r"down_blocks\.(\d)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
    r"up_blocks\.(\d)\.resnets": lambda match: f"up.{2 - int(match[1])}.block",
    r"up_blocks\.(\d)\.upsamplers\.0": lambda match: f"up.{2 - int(match[1])}.upsample",
    r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"to_out\.0": "proj_out",
    "to_|group_|conv_(?=norm_out)": "",
}
# A name with `|q|` in it is one of several that are joined, in the order of q, k, v and z.
OPEN_CLIP = {
    r"^embeddings\.position_embedding\.weight": "positional_embedding",
    r"^embeddings\.": "",
    "^final_layer_norm": "ln_final",
    r"^encoder\.layers": "transformer.resblocks",
    r"self_attn\.([qkv])_proj\.": r"attn.in_proj_|\1|",
    "self_attn": "attn",
    "layer_norm": "ln_",
    "fc1": "c_fc",
    "fc2": "c_proj",
}
MMDIT = {
    r"^pos_embed\.pos_embed": "pos_embed",
    r"^pos_embed\.proj": "x_embedder.proj",
    r"^time_text_embed\.timestep_embedder": "t_embedder",
    r"^time_text_embed\.text_embedder": "y_embedder",
    r"linear_(\d)": lambda match: f"mlp.{2 * int(match[1]) - 2}",
    "^transformer_blocks": "joint_blocks",
    r"(attn2?)\.to_([qkv])\b": r"x_block.\1.qkv|\2|",
    r"attn\.add_([qkv])_proj": r"context_block.attn.qkv|\1|",
    r"attn\.norm_added_([qk])": r"context_block.attn.ln_\1",
    r"(attn2?)\.norm_([qk])": r"x_block.\1.ln_\2",
    r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
    r"attn\.to_add_out": "context_block.attn.proj",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"ff\.": "x_block.mlp.",
    r"ff_context\.": "context_block.mlp.",
    r"net\.0\.proj": "fc1",
    r"net\.2": "fc2",
    "^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
FLUX = {
    r"^time_text_embed\.timestep_embedder": "time_in",
    r"^time_text_embed\.text_embedder": "vector_in",
    r"^time_text_embed\.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "^x_embedder": "img_in",
    "^context_embedder": "txt_in",
    r"^single_transformer_blocks\.(\d)\.attn\.to_([qkv])": r"single_blocks.\1.linear1|\2|",
    r"^single_transformer_blocks\.(\d)\.proj_mlp": r"single_blocks.\1.linear1|z|",
    r"^single_transformer_blocks\.(\d)\.proj_out": r"single_blocks.\1.linear2",
    r"^single_transformer_blocks\.(\d)\.norm\.linear": r"single_blocks.\1.modulation.lin",
    r"^single_transformer_blocks\.(\d)\.attn\.norm_": r"single_blocks.\1.norm.",
    "^transformer_blocks": "double_blocks",
    r"attn\.to_([qkv])\b": r"img_attn.qkv|\1|",
    r"attn\.add_([qkv])_proj": r"txt_attn.qkv|\1|",
    r"attn\.norm_added_": "txt_attn.norm.",
    r"attn\.norm_": "img_attn.norm.",
    r"norm\.q\.weight": "norm.query_norm.scale",
    r"norm\.k\.weight": "norm.key_norm.scale",
    r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj",
    r"norm1\.linear": "img_mod.lin",
    r"norm1_context\.linear": "txt_mod.lin",
    r"ff\.net\.(\d)(\.proj)?": r"img_mlp.\1",
    r"ff_context\.net\.(\d)(\.proj)?": r"txt_mlp.\1",
    "^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
FLUX2 = {
    r"^time_guidance_embed": "time_text_embed",
    r"(_modulation\w*)\.linear": r"\1.lin",
    r"^single_transformer_blocks\.(\d)\.attn\.to_qkv_mlp_proj": r"single_blocks.\1.linear1",
    r"^single_transformer_blocks\.(\d)\.attn\.to_out": r"single_blocks.\1.linear2",
    "linear_in": "net.0",
    "linear_out": "net.2",
} | FLUX
Z_IMAGE = {r"all_(\w+)\.2-1": r"\1", r"to_([qkv])\b": r"qkv|\1|", r"to_out\.0": "out", r"norm_([qk])\b": r"\1_norm"}
KREA2 = {
    "^img_in": "first",
    r"^time_embed\.linear_(\d)": lambda match: f"tmlp.{2 * int(match[1]) - 2}",
    "^time_mod_proj": "tproj.1",
    r"^txt_in\.norm\.weight": "txtmlp.0.scale",
    r"^txt_in\.linear_(\d)": lambda match: f"txtmlp.{2 * int(match[1]) - 1}",
    "^text_fusion": "txtfusion",
    "^transformer_blocks": "blocks",
    r"^final_layer\.scale_shift_table": "last.modulation.lin",
    r"^final_layer\.norm\.weight": "last.norm.scale",
    "^final_layer": "last",
    "scale_shift_table": "mod.lin",
    r"to_out\.0": "wo",
    "to_gate": "gate",
    r"to_([qkv])": r"w\1",
    r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
    r"norm1\.weight": "prenorm.scale",
    r"norm2\.weight": "postnorm.scale",
    r"\.ff\.": ".mlp.",
}
QWEN_IMAGE_21 = {"gate_layer": "gate_up|q|", r"img_mlp\.proj": "img_mlp.gate_up|k|"}
RULES = {"sd3": MMDIT, "flux": FLUX, "sdxl": UNET, "sd": UNET | {r"^output_blocks\.1\.2": "output_blocks.1.1"}}
RULES |= {"flux2": FLUX2, "flux2-klein": FLUX2, "z-image": Z_IMAGE, "krea2": KREA2, "qwen-image-2.1": QWEN_IMAGE_21}
RULES |= {"qwen-image": {}, "qwen-image-edit-plus": {}}
RULES["wan"] = {
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_out\.0": "o",
    "to_": "",
    r"net\.(\d)(\.proj)?": r"\1",
    "norm2": "norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    r"^condition_embedder\.(\w+)_embedder\.linear_(\d)": lambda match: f"{match[1]}_embedding.{2 * int(match[2]) - 2}",
    r"^condition_embedder\.time_proj": "time_projection.1",
    "^proj_out": "head.head",
}
# diffusers keeps the scale of these before their shift.
SWAPPED = {
    "sd3": r"norm_out\.|transformer_blocks\.1\.norm1_context\.",
    **dict.fromkeys(("flux", "flux2", "flux2-klein"), r"norm_out\."),
}


def renamed(tensors, rules, prefix=""):
    parts = defaultdict(dict)
    for name, tensor in tensors.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        part = re.search(r"\|(.)\||$", name)
        parts[prefix + name.replace(part[0], "")]["qkvz".index(part[1] or "q")] = tensor
    return {name: torch.cat([each[key] for key in sorted(each)]) for name, each in parts.items()}


def original_denoiser(family, denoiser, prefix="model.diffusion_model."):
    tensors = {
        name: torch.cat(each.chunk(2)[::-1]) if re.match(SWAPPED.get(family, "$"), name) else each
        for name, each in denoiser.state_dict().items()
    }
    return renamed(tensors, RULES[family], prefix)


def in_scaled_fp8(tensors, ending="weight_scale"):
    """Quantizes each linear layer as ComfyUI does, under its older or its newer keys. Also returns what that leaves."""
    stored, restored = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and name.endswith(".weight") and re.search(r"\.\d+\.|final_layer", name):
            scale, layer = weight.abs().max() / 448, name.removesuffix("weight")
            stored |= {name: (weight / scale).to(torch.float8_e4m3fn), layer + ending: scale}
            stored[layer + ("comfy_quant" if ending == "weight_scale" else "scale_input")] = torch.ones(
                27, dtype=torch.uint8
            )
            restored[name] = stored[name].float() * scale
    return stored, restored


def original_vae(vae, prefix=""):
    return renamed(vae.state_dict(), VAE, prefix)


def _clip(encoder, prefix):
    return renamed(encoder.state_dict(), {r"^(?!text_)": "text_model."}, prefix)


def _text_encoders(family, pipeline):
    if family == "sd":
        # As in older files, which lack `text_model.`.
        return renamed(pipeline.text_encoder.state_dict(), {}, "cond_stage_model.transformer.")
    if family == "sd3":
        t5 = renamed(pipeline.text_encoder_3.state_dict(), {}, "text_encoders.t5xxl.transformer.")
        del t5["text_encoders.t5xxl.transformer.encoder.embed_tokens.weight"]  # As ComfyUI saves it.
        return t5 | _clip(pipeline.text_encoder_2, "text_encoders.clip_g.transformer.")
    second, prefix = pipeline.text_encoder_2, "conditioner.embedders.1.model."
    return (
        _clip(pipeline.text_encoder, "conditioner.embedders.0.transformer.")
        | renamed(second.text_model.state_dict(), OPEN_CLIP, prefix)
        | {f"{prefix}text_projection": second.text_projection.weight.T.contiguous()}
    )


def write_single_file(family, pipeline, path, **more):
    """SD3's first text encoder is left out."""
    vae, text = original_vae(pipeline.vae, "first_stage_model."), _text_encoders(family, pipeline)
    save_file(original_denoiser(family, denoiser_of(pipeline)) | vae | text | more, path)
    return path
