"""What ai-toolkit does differently for each `arch` that tunerd can train."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tunerd.importing import layers
from tunerd.importing.layers import ATTENTION, BlockLayers


@dataclass(frozen=True)
class Architecture:
    layers: BlockLayers
    shift: int | str = "resolution"  # That of `timestep_type: shift`. 0 for a diffusion model.
    has_clip: bool = False
    edits: bool = False
    takes_negative_prompt: bool = True
    no_guidance: int = 1  # The guidance scale at which the diffusers pipeline does not guide.
    pipeline: str = ""  # For a single file whose weights do not say which model it is.
    # For each list of blocks, the published model's number of them and the layers in each. Empty if the number varies,
    # or if ai-toolkit's layers do not have diffusers' names.
    blocks: Mapping[str, tuple[int, tuple[str, ...]]] = field(default_factory=dict)


def _under(module: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{module}.{layer}" for layer in names)


JOINT_ATTENTION = _under("attn", layers.SD3.attention)
FLUX_BLOCKS = {
    "transformer_blocks": (19, JOINT_ATTENTION + layers.FLUX.feed_forward + layers.MODULATIONS),
    "single_transformer_blocks": (38, (*_under("attn", ATTENTION[:3]), "proj_mlp", "proj_out", "norm.linear")),
}
QWEN_BLOCKS = {"transformer_blocks": (60, JOINT_ATTENTION + layers.QWEN.feed_forward + layers.QWEN.others)}
Z_BLOCKS = {"layers": (30, _under("attention", ATTENTION) + layers.Z_IMAGE.feed_forward + layers.Z_IMAGE.others)}

UNET = Architecture(layers.UNET, shift=0, has_clip=True)
FLUX = Architecture(layers.FLUX, has_clip=True, takes_negative_prompt=False, blocks=FLUX_BLOCKS)
QWEN = Architecture(layers.QWEN, pipeline="Qwen/Qwen-Image", blocks=QWEN_BLOCKS)
KLEIN = Architecture(layers.FLUX2, edits=True)
ARCHITECTURES = {
    **dict.fromkeys(("sd1", "sd15", "sd2", "sdxl", "ssd", "vega"), UNET),
    "pixart_sigma": Architecture(layers.PIXART, shift=0),
    "sd3": Architecture(layers.SD3, shift=3, has_clip=True),
    **dict.fromkeys(("flux", "flex1"), FLUX),
    "flux_kontext": replace(FLUX, edits=True, pipeline="black-forest-labs/FLUX.1-Kontext-dev"),
    "chroma": Architecture(layers.CHROMA),
    "f-lite": Architecture(layers.F_LITE),
    "qwen_image": QWEN,
    "qwen_image_edit": replace(QWEN, edits=True, pipeline="Qwen/Qwen-Image-Edit"),
    "qwen_image_edit_plus": replace(QWEN, edits=True, pipeline="Qwen/Qwen-Image-Edit-2509"),
    "flux2": replace(KLEIN, takes_negative_prompt=False),
    "flux2_klein_4b": replace(KLEIN, pipeline="black-forest-labs/FLUX.2-klein-base-4B"),
    "flux2_klein_9b": replace(KLEIN, pipeline="black-forest-labs/FLUX.2-klein-base-9B"),
    "zimage": Architecture(layers.Z_IMAGE, shift=3, no_guidance=0, blocks=Z_BLOCKS),
    "krea2": Architecture(layers.KREA2, no_guidance=0),
}
UNKNOWN = Architecture(BlockLayers(()))
# Older files have a switch in place of `arch`. The first one that is on decides.
SWITCHES = {
    "is_v2": "sd2",
    "is_v3": "sd3",
    "is_xl": "sdxl",
    "is_pixart_sigma": "pixart_sigma",
    "is_pixart": "pixart",
    "is_auraflow": "auraflow",
    "is_flux": "flux",
    "is_lumina2": "lumina2",
    "is_vega": "vega",
    "is_ssd": "ssd",
}
