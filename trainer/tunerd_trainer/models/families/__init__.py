"""One folder for each model family: `facts.py`, which needs no torch, and `model.py`, which calls its networks."""

from tunerd_trainer.models.families.chroma.facts import FACTS as CHROMA
from tunerd_trainer.models.families.ddpm.facts import FACTS as DDPM
from tunerd_trainer.models.families.deepfloyd_if.facts import FACTS as DEEPFLOYD_IF
from tunerd_trainer.models.families.f_lite.facts import FACTS as F_LITE
from tunerd_trainer.models.families.flux.facts import FACTS as FLUX
from tunerd_trainer.models.families.flux2.facts import FACTS as FLUX2
from tunerd_trainer.models.families.flux2_klein.facts import FACTS as FLUX2_KLEIN
from tunerd_trainer.models.families.flux_kontext.facts import FACTS as FLUX_KONTEXT
from tunerd_trainer.models.families.krea2.facts import FACTS as KREA2
from tunerd_trainer.models.families.pixart_sigma.facts import FACTS as PIXART_SIGMA
from tunerd_trainer.models.families.qwen_image.facts import FACTS as QWEN_IMAGE
from tunerd_trainer.models.families.qwen_image21.facts import FACTS as QWEN_IMAGE21
from tunerd_trainer.models.families.qwen_image_edit.facts import FACTS as QWEN_IMAGE_EDIT
from tunerd_trainer.models.families.qwen_image_edit.facts import PLUS_FACTS as QWEN_IMAGE_EDIT_PLUS
from tunerd_trainer.models.families.sd.facts import FACTS as SD
from tunerd_trainer.models.families.sd3.facts import FACTS as SD3
from tunerd_trainer.models.families.sdxl.facts import FACTS as SDXL
from tunerd_trainer.models.families.wan.facts import FACTS as WAN
from tunerd_trainer.models.families.wan_i2v.facts import FACTS as WAN_I2V
from tunerd_trainer.models.families.z_image.facts import FACTS as Z_IMAGE

# A single-file checkpoint belongs to the first of these whose marker key it has.
FAMILIES = {
    facts.name: facts
    for facts in (
        *(KREA2, Z_IMAGE, FLUX2_KLEIN, FLUX2, QWEN_IMAGE21, QWEN_IMAGE, QWEN_IMAGE_EDIT_PLUS, QWEN_IMAGE_EDIT, CHROMA),
        *(WAN, WAN_I2V, SD3, FLUX, FLUX_KONTEXT, PIXART_SIGMA, SDXL, SD, F_LITE, DEEPFLOYD_IF, DDPM),
    )
}
