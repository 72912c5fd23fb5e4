from tunerd_trainer.models.family_facts import (
    ATTENTION,
    QKV,
    Distilled,
    FamilyFacts,
    Flow,
    OriginalNames,
    SingleFile,
    WebUIs,
    qwen_vae_latents,
)

PATCH = 2
RAW = "krea/Krea-2-Raw"
TURBO = Distilled(
    RAW,
    "ostris/krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors",
    inference_steps=8,
    guidance=0,  # For this pipeline, 0 is no guidance.
)
EMBEDDERS = ("img_in", "txt_in.linear_1", "txt_in.linear_2", "time_embed.linear_1", "time_embed.linear_2")

NAMES = OriginalNames(
    {
        "^blocks": "transformer_blocks",
        "^txtfusion": "text_fusion",
        "attn.to_qkv$": QKV,
        "attn.w([qkv])$": r"attn.to_\1",
        "attn.wo$": "attn.to_out.0",
        "attn.gate$": "attn.to_gate",
        "mlp.(gate|up|down)$": r"ff.\1",
        "^first$": "img_in",
        "^last.linear$": "final_layer.linear",
        "^tmlp.0$": "time_embed.linear_1",
        "^tmlp.2$": "time_embed.linear_2",
        "^tproj.1$": "time_mod_proj",
        "^txtmlp.1$": "txt_in.linear_1",
        "^txtmlp.3$": "txt_in.linear_2",
    }
)

FACTS = FamilyFacts(
    name="krea2",
    implementation="krea2.model:Krea2",
    pipeline="Krea2Pipeline",
    published=(RAW, "krea/Krea-2-Turbo"),
    denoiser="transformer",
    text_encoder_count=1,
    latents=lambda configs: qwen_vae_latents(configs, PATCH, native_side=128),
    transformer_blocks=("transformer_blocks",),
    default_text_tokens=512,
    pads_text=False,
    text_length_class=lambda tokens: 0,
    long_tokenizer="tokenizer",
    flow=Flow(),
    distilled=lambda name, index, configs: TURBO if index.get("is_distilled") else None,
    lora_targets=(
        *(*ATTENTION, "to_gate", "ff.gate", "ff.up", "ff.down"),
        *(*EMBEDDERS, "time_mod_proj", "text_fusion.projector", "final_layer.linear"),
    ),
    single_file=SingleFile(("txtfusion.projector.weight", "text_fusion.projector.weight"), reads_vae=False),
    original_names=lambda config: NAMES,
    web_uis=WebUIs(lambda config: ("krea-2", "krea2"), reads_diffusers_keys=True, reads_kohya_keys=False),
)
