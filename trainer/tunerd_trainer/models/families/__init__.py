"""One folder for each model family: `facts.py`, which needs no torch, and `model.py`, which calls its networks."""

from tunerd_trainer.models.families.ddpm.facts import FACTS as DDPM
from tunerd_trainer.models.families.deepfloyd_if.facts import FACTS as DEEPFLOYD_IF
from tunerd_trainer.models.families.f_lite.facts import FACTS as F_LITE
from tunerd_trainer.models.families.flux.facts import FACTS as FLUX
from tunerd_trainer.models.families.pixart_sigma.facts import FACTS as PIXART_SIGMA
from tunerd_trainer.models.families.sd.facts import FACTS as SD
from tunerd_trainer.models.families.sd3.facts import FACTS as SD3
from tunerd_trainer.models.families.sdxl.facts import FACTS as SDXL

# A single-file checkpoint belongs to the first of these whose marker key it has.
FAMILIES = {facts.name: facts for facts in (SD3, FLUX, SDXL, SD, PIXART_SIGMA, F_LITE, DEEPFLOYD_IF, DDPM)}
