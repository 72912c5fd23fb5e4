from dataclasses import replace

from tunerd_trainer.core.buckets import Canvas, Size
from tunerd_trainer.models.families.flux.facts import FACTS as FLUX
from tunerd_trainer.models.family_facts import References

# The sizes that the model was trained on, each also on its side. Its pipeline gives a reference the nearest in shape.
PORTRAITS = ((672, 1568), (688, 1504), (720, 1456), (752, 1392), (800, 1328), (832, 1248), (880, 1184), (944, 1104))
SIZES = (*PORTRAITS, (1024, 1024), *(size[::-1] for size in PORTRAITS))


def _reference_size(source: Size, side: int, canvas: Canvas) -> Size:
    nearest = min(SIZES, key=lambda size: abs(size[0] / size[1] - source.width / source.height))
    return Size(*(canvas.nearest(each * side / 1024) for each in nearest))


FACTS = replace(
    FLUX,
    name="flux-kontext",
    implementation="flux_kontext.model:FluxKontext",
    pipeline="FluxKontextPipeline",
    published=("black-forest-labs/FLUX.1-Kontext-dev",),
    references=References(max_count=1, size=_reference_size),
)
