from dataclasses import replace

from tunerd_trainer.models.families.flux2.facts import FACTS as FLUX2
from tunerd_trainer.models.family_facts import Config, Configs, Distilled, WebUIs

SMALL, LARGE = (f"black-forest-labs/FLUX.2-klein-base-{size}" for size in ("4B", "9B"))


def _distilled(name: str, index: Config, configs: Configs) -> Distilled | None:
    base = LARGE if configs["transformer"].get("num_attention_heads") == 32 else SMALL
    return Distilled(base, inference_steps=4, guidance=1) if index.get("is_distilled") else None


FACTS = replace(
    FLUX2,
    name="flux2-klein",
    implementation="flux2_klein.model:Flux2Klein",
    pipeline="Flux2KleinPipeline",
    published=(SMALL, LARGE),
    part_classes={},
    embeds_guidance=False,
    distilled=_distilled,
    takes_negative_prompt=True,
    web_uis=WebUIs(lambda config: ("flux-2-klein", "flux2_klein"), reads_diffusers_keys=True),
)
