import math

from tunerd_trainer.core.buckets import Canvas, Size
from tunerd_trainer.models.families.flux.names import FLUX_NAMES
from tunerd_trainer.models.family_facts import (
    ATTENTION,
    TEXT_ATTENTION,
    FamilyFacts,
    Flow,
    OriginalNames,
    References,
    SingleFile,
    WebUIs,
    vae_latents,
)

PATCH = 2
DEV = "black-forest-labs/FLUX.2-dev"
MIN_REFERENCE_SIDE = 64  # The pipeline refuses a smaller reference.


def _reference_size(source: Size, side: int, canvas: Canvas) -> Size:
    """As in the pipeline, a reference is only ever shrunk, and its sides are rounded down."""
    scale = max(min(1, side / math.sqrt(source.width * source.height)), MIN_REFERENCE_SIDE / min(source))
    return Size(*(max(MIN_REFERENCE_SIDE, int(each * scale) // canvas.multiple * canvas.multiple) for each in source))


NAMES = OriginalNames(
    {
        **FLUX_NAMES.rules,
        "linear1$": "attn.to_qkv_mlp_proj",
        "linear2$": "attn.to_out",
        "img_mlp.0$": "ff.linear_in",
        "img_mlp.2$": "ff.linear_out",
        "txt_mlp.0$": "ff_context.linear_in",
        "txt_mlp.2$": "ff_context.linear_out",
        "(_modulation(_img|_txt)?).lin$": r"\1.linear",
        "^time_in.": "time_guidance_embed.timestep_embedder.",
        "^guidance_in.": "time_guidance_embed.guidance_embedder.",
    },
    FLUX_NAMES.swapped,
)
FACTS = FamilyFacts(
    name="flux2",
    implementation="flux2.model:Flux2",
    pipeline="Flux2Pipeline",
    published=(DEV,),
    denoiser="transformer",
    text_encoder_count=1,
    latents=lambda configs: vae_latents(configs, PATCH, native_side=128),
    transformer_blocks=("transformer_blocks", "single_transformer_blocks"),
    # The published processor needs torchvision. For text, all it does is call this tokenizer.
    part_classes={"tokenizer": "transformers:AutoTokenizer"},
    default_text_tokens=512,
    long_tokenizer="tokenizer",
    flow=Flow(),  # The sampler's shift depends on its number of steps, so training takes the scheduler's own.
    embeds_guidance=True,
    references=References(size=_reference_size),
    # The last two are the single blocks' only layers.
    lora_targets=(*ATTENTION, *TEXT_ATTENTION, "linear_in", "linear_out", "to_qkv_mlp_proj", "attn.to_out"),
    takes_negative_prompt=False,
    single_file=SingleFile(
        ("single_stream_modulation.lin.weight", "single_stream_modulation.linear.weight"),
        lambda shapes: (
            DEV if any(key.startswith("guidance_in.") or ".guidance_embedder." in key for key in shapes) else ""
        ),
        reads_vae=False,
    ),
    original_names=lambda config: NAMES,
    web_uis=WebUIs(lambda config: ("flux-2-dev", "flux2"), reads_diffusers_keys=True),
)
