"""The layer names of Black Forest Labs' code, which kohya's trainer and ComfyUI use, and those of XLabs' LoRAs."""

from tunerd_trainer.models.family_facts import QKV, TEXT_QKV, OriginalNames

FLUX_NAMES = OriginalNames(
    {
        "^double_blocks": "transformer_blocks",
        "^single_blocks": "single_transformer_blocks",
        "(img_attn.qkv|qkv_lora1)$": QKV,
        "(txt_attn.qkv|qkv_lora2)$": TEXT_QKV,
        "(img_attn.proj|proj_lora1)$": "attn.to_out.0",
        "(txt_attn.proj|proj_lora2)$": "attn.to_add_out",
        "img_mlp.0$": "ff.net.0.proj",
        "img_mlp.2$": "ff.net.2",
        "txt_mlp.0$": "ff_context.net.0.proj",
        "txt_mlp.2$": "ff_context.net.2",
        "img_mod.lin$": "norm1.linear",
        "txt_mod.lin$": "norm1_context.linear",
        "linear1$": (*QKV, "proj_mlp"),
        r"(?<=\d.)(linear1.)?qkv$": QKV,
        "linear2$": "proj_out",
        r"(blocks.\d+).proj$": r"\1.proj_out",
        r"(?<=\d.)modulation.lin$": "norm.linear",
        "^img_in$": "x_embedder",
        "^txt_in$": "context_embedder",
        "^time_in.": "time_text_embed.timestep_embedder.",
        "^vector_in.": "time_text_embed.text_embedder.",
        "^guidance_in.": "time_text_embed.guidance_embedder.",
        "in_layer$": "linear_1",
        "out_layer$": "linear_2",
        "^final_layer.linear$": "proj_out",
        "^final_layer.adaLN_modulation.1$": "norm_out.linear",
    },
    swapped=("final_layer.adaLN_modulation.1",),
)
