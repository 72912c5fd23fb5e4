"""The layer names of Wan's original code, which ComfyUI and most trainers use, and diffusers' names for them."""

import re
from collections.abc import Collection

from tunerd_trainer.models.family_facts import ExportNames, OriginalNames

# A block's layers, and then the others, by their original names.
IN_BLOCKS = {
    **{
        f"{original}.{layer}": f"{attention}.{own}"
        for original, attention in (("self_attn", "attn1"), ("cross_attn", "attn2"))
        for layer, own in (("q", "to_q"), ("k", "to_k"), ("v", "to_v"), ("o", "to_out.0"))
    },
    "cross_attn.k_img": "attn2.add_k_proj",
    "cross_attn.v_img": "attn2.add_v_proj",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
}
OUTSIDE_BLOCKS = {
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "head.head": "proj_out",
}


def _diffusers_converts(layers: Collection[str]) -> bool:
    """Its converter needs a layer in a block, and takes the image's keys and values only together."""
    has_keys, has_values = (any(name.endswith(f"add_{each}_proj") for name in layers) for each in "kv")
    return has_keys == has_values and any(name.startswith("blocks.") for name in layers)


WAN_NAMES = OriginalNames({f"{original}$": own for original, own in (IN_BLOCKS | OUTSIDE_BLOCKS).items()})
EXPORT_NAMES = ExportNames(
    {f"{re.escape(own)}$": original for original, own in (IN_BLOCKS | OUTSIDE_BLOCKS).items()}, _diffusers_converts
)
