from tunerd_trainer.models import family_facts
from tunerd_trainer.models.family_facts import Config, FamilyFacts, Flow, Shapes, SingleFile, WebUIs, vae_latents

PATCH = 2


def _flux_base(shapes: Shapes) -> str:
    return "black-forest-labs/FLUX.1-" + ("dev" if "guidance_in.in_layer.weight" in shapes else "schnell")


def _flux_tags(config: Config) -> tuple[str, str]:
    return "flux-1-dev" if config.get("guidance_embeds") else "flux-1-schnell", "flux1"


FACTS = FamilyFacts(
    name="flux",
    implementation="flux.model:Flux",
    pipeline="FluxPipeline",
    denoiser="transformer",
    text_encoder_count=2,
    latents=lambda configs: vae_latents(configs, PATCH, native_side=128),
    transformer_blocks=("transformer_blocks", "single_transformer_blocks"),
    default_text_tokens=512,
    long_tokenizer="tokenizer_2",
    flow=Flow(),
    takes_negative_prompt=False,
    single_file=SingleFile(
        "double_blocks.0.img_mod.lin.weight",
        {"text_encoder": family_facts.CLIP_L, "text_encoder_2": family_facts.T5},
        _flux_base,
    ),
    web_uis=WebUIs(_flux_tags, reads_diffusers_keys=True),
)
