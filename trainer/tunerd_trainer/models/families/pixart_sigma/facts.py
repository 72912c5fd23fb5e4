from operator import itemgetter

from tunerd_trainer.models.family_facts import FamilyFacts, SingleFile, Usage, vae_latents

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
    usage=Usage(switched_off=("clean_caption", "use_resolution_binning")),
)
