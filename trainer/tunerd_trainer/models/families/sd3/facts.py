from tunerd_trainer.models import family_facts
from tunerd_trainer.models.family_facts import (
    ATTENTION,
    QKV,
    TEXT_ATTENTION,
    TEXT_QKV,
    Config,
    Configs,
    Distilled,
    FamilyFacts,
    Flow,
    LatentSpec,
    OriginalNames,
    Shapes,
    SingleFile,
    WebUIs,
    vae_latents,
)

LARGE, MEDIUM = (f"stabilityai/stable-diffusion-3.5-{size}" for size in ("large", "medium"))


def _latents(configs: Configs) -> LatentSpec:
    config = configs["transformer"]
    patch = config["patch_size"]
    return vae_latents(configs, patch, config["sample_size"], config["pos_embed_max_size"] * patch)


def _sd3_base(shapes: Shapes) -> str:
    if any("_blocks.37." in key for key in shapes):
        return LARGE
    is_medium = any(".attn2." in key for key in shapes)
    return "stabilityai/stable-diffusion-" + ("3.5-medium" if is_medium else "3-medium-diffusers")


def _original_names(config: Config) -> OriginalNames:
    return OriginalNames(
        {
            "^joint_blocks": "transformer_blocks",
            "x_block.attn.qkv$": QKV,
            "x_block.attn2.qkv$": ("attn2.to_q", "attn2.to_k", "attn2.to_v"),
            "context_block.attn.qkv$": TEXT_QKV,
            "x_block.(attn2?).proj$": r"\1.to_out.0",
            "context_block.attn.proj$": "attn.to_add_out",
            "x_block.adaLN_modulation.1$": "norm1.linear",
            "context_block.adaLN_modulation.1$": "norm1_context.linear",
            "x_block.mlp": "ff",
            "context_block.mlp": "ff_context",
            "fc1$": "net.0.proj",
            "fc2$": "net.2",
            "^x_embedder": "pos_embed",
            "^t_embedder": "time_text_embed.timestep_embedder",
            "^y_embedder": "time_text_embed.text_embedder",
            "mlp.0$": "linear_1",
            "mlp.2$": "linear_2",
            "^final_layer.linear$": "proj_out",
            "^final_layer.adaLN_modulation.1$": "norm_out.linear",
        },
        (
            "final_layer.adaLN_modulation.1",
            f"joint_blocks.{config.get('num_layers', 18) - 1}.context_block.adaLN_modulation.1",
        ),
    )


FACTS = FamilyFacts(
    name="sd3",
    implementation="sd3.model:SD3",
    pipeline="StableDiffusion3Pipeline",
    published=(LARGE, MEDIUM),
    denoiser="transformer",
    text_encoder_count=3,
    clip_count=2,
    default_clip_skip=2,
    latents=_latents,
    transformer_blocks=("transformer_blocks",),
    last_encoder_is_optional=True,
    default_text_tokens=256,
    long_tokenizer="tokenizer_3",
    flow=Flow(),
    distilled=lambda name, index, configs: (
        Distilled(MEDIUM if "medium" in name else LARGE) if "turbo" in name else None
    ),
    lora_targets=(*ATTENTION, *TEXT_ATTENTION),
    single_file=SingleFile(
        ("joint_blocks.0.x_block.attn.qkv.weight", "pos_embed.pos_embed"),
        _sd3_base,
        {"text_encoder": family_facts.CLIP_L, "text_encoder_2": family_facts.CLIP_G, "text_encoder_3": family_facts.T5},
    ),
    original_names=_original_names,
    web_uis=WebUIs(lambda config: ("stable-diffusion-3", "sd3"), reads_diffusers_keys=True),
)
