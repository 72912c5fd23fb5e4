from operator import itemgetter

from tunerd_trainer.models.family_facts import FamilyFacts, OriginalNames, SingleFile, Usage, vae_latents

NAMES = OriginalNames(
    {
        "^blocks": "transformer_blocks",
        "cross_attn.q_linear$": "attn2.to_q",
        "cross_attn.kv_linear$": ("attn2.to_k", "attn2.to_v"),
        "cross_attn.proj$": "attn2.to_out.0",
        "attn.qkv$": ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
        "attn.proj$": "attn1.to_out.0",
        "mlp.fc1$": "ff.net.0.proj",
        "mlp.fc2$": "ff.net.2",
        "^x_embedder": "pos_embed",
        "^y_embedder.y_proj.fc": "caption_projection.linear_",
        "^t_embedder.mlp.0$": "adaln_single.emb.timestep_embedder.linear_1",
        "^t_embedder.mlp.2$": "adaln_single.emb.timestep_embedder.linear_2",
        "^t_block.1$": "adaln_single.linear",
        "^final_layer.linear$": "proj_out",
    }
)

FACTS = FamilyFacts(
    name="pixart-sigma",
    implementation="pixart_sigma.model:PixArtSigma",
    pipeline="PixArtSigmaPipeline",
    published=("PixArt-alpha/PixArt-Sigma-XL-2-1024-MS",),
    denoiser="transformer",
    text_encoder_count=1,
    latents=lambda configs: vae_latents(configs, *itemgetter("patch_size", "sample_size")(configs["transformer"])),
    transformer_blocks=("transformer_blocks",),
    part_classes={"transformer": "diffusers:PixArtTransformer2DModel"},  # The published index names an older class.
    default_text_tokens=300,
    pads_text=False,
    text_length_class=lambda tokens: 0,
    text_encoding_version=2,
    long_tokenizer="tokenizer",
    single_file=SingleFile(("adaln_single.linear.weight",)),
    original_names=lambda config: NAMES,
    usage=Usage(switched_off=("clean_caption", "use_resolution_binning")),
)
