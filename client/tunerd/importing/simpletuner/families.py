"""SimpleTuner's families that tunerd can train, with the model of each flavour."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tunerd.importing import layers
from tunerd.importing.layers import ATTENTION, BlockLayers


@dataclass(frozen=True)
class Family:
    layers: BlockLayers
    flavours: Mapping[str, str] = field(default_factory=dict)  # The Hub id of each; the first is the default.
    is_flow: bool = False
    has_clip: bool = False
    has_controlnet: bool = False  # In tunerd.
    lora_targets: tuple[str, ...] = ATTENTION
    edit_flavours: tuple[str, ...] = ()
    assistants: Mapping[str, str] = field(default_factory=dict)  # The assistant LoRA of each distilled flavour.


BFL, PIXART, TERMINUS = "black-forest-labs", "PixArt-alpha/PixArt-Sigma-XL-2", "terminusresearch"
Z_ASSISTANT = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter"
UNET = Family(layers.UNET, has_clip=True, has_controlnet=True)

FAMILIES = {
    "legacy": UNET,
    "sd1x": replace(
        UNET,
        flavours={
            "dreamshaper": "Lykon/dreamshaper-8",
            "1.5": "stable-diffusion-v1-5/stable-diffusion-v1-5",
            "1.4": "CompVis/stable-diffusion-v1-4",
        },
    ),
    "sd2x": replace(
        UNET,
        flavours={
            "pseudoflex-v2": "bghira/pseudo-flex-v2",
            "pseudojourney": "bghira/pseudo-journey-v2",
            "digitaldiffusion": "Junglerally/Digital-Diffusion",
            "2.1": "stabilityai/stable-diffusion-2-1",
        },
    ),
    "sdxl": replace(
        UNET, flavours={f"base-{each}": f"stabilityai/stable-diffusion-xl-base-{each}" for each in ("1.0", "0.9")}
    ),
    "deepfloyd": Family(
        layers.DEEPFLOYD,
        {
            "i-medium-400m": "DeepFloyd/IF-I-M-v1.0",
            "i-large-900m": "DeepFloyd/IF-I-L-v1.0",
            "i-xlarge-4.3b": "DeepFloyd/IF-I-XL-v1.0",
        },
    ),
    "pixart_sigma": Family(
        layers.PIXART,
        {
            **{
                f"900M-1024-{each}": f"{TERMINUS}/pixart-900m-1024-ft-{each}"
                for each in ("v0.6", "v0.7-stage1", "v0.7-stage2")
            },
            "600M-512": f"{PIXART}-512-MS",
            "600M-1024": f"{PIXART}-1024-MS",
            "600M-2048": f"{PIXART}-2K-MS",
        },
    ),
    "sd3": Family(
        layers.SD3,
        {each: f"stabilityai/stable-diffusion-3.5-{each}" for each in ("medium", "large")},
        is_flow=True,
        has_clip=True,
    ),
    "flux": Family(
        layers.FLUX,
        {
            "krea": f"{BFL}/FLUX.1-Krea-dev",
            "dev": f"{BFL}/FLUX.1-dev",
            "schnell": f"{BFL}/FLUX.1-schnell",
            "kontext": f"{BFL}/FLUX.1-Kontext-dev",
            "fluxbooru": f"{TERMINUS}/fluxbooru-v0.3",
            "libreflux": "jimmycarter/LibreFlux-SimpleTuner",
        },
        is_flow=True,
        has_clip=True,
        edit_flavours=("kontext",),
        assistants={"schnell": "ostris/FLUX.1-schnell-training-adapter/pytorch_lora_weights.safetensors"},
    ),
    "chroma": Family(
        layers.CHROMA,
        {each.lower(): f"lodestones/Chroma1-{each}" for each in ("Base", "HD", "Flash")},
        is_flow=True,
    ),
    "flux2": Family(
        layers.FLUX2,
        {
            "klein-9b": f"{BFL}/FLUX.2-klein-base-9B",
            "klein-4b": f"{BFL}/FLUX.2-klein-base-4B",
            "dev": f"{BFL}/FLUX.2-dev",
        },
        is_flow=True,
        lora_targets=(*ATTENTION, "to_qkv_mlp_proj"),
        edit_flavours=("klein-9b", "klein-4b", "dev", ""),
    ),
    "qwen_image": Family(
        layers.QWEN,
        {
            "v2.0": "Qwen/Qwen-Image-2512",
            "v1.0": "Qwen/Qwen-Image",
            "edit-v1": "Qwen/Qwen-Image-Edit",
            "edit-v2": "Qwen/Qwen-Image-Edit-2509",
            "edit-v2+": "Qwen/Qwen-Image-Edit-2509",
            "edit-v3": "Qwen/Qwen-Image-Edit-2511",
        },
        is_flow=True,
        edit_flavours=("edit-v1", "edit-v2", "edit-v2+", "edit-v3"),
    ),
    "z_image": Family(
        layers.Z_IMAGE,
        {
            **dict.fromkeys(("turbo-ostris-v2", "turbo"), "Tongyi-MAI/Z-Image-Turbo"),
            "base": "Tongyi-MAI/Z-Image",
        },
        is_flow=True,
        assistants={"turbo": f"{Z_ASSISTANT}_v1.safetensors", "turbo-ostris-v2": f"{Z_ASSISTANT}_v2.safetensors"},
    ),
    "krea2": Family(layers.KREA2, {"raw": "krea/Krea-2-Raw", "turbo": "krea/Krea-2-Turbo"}, is_flow=True),
}
UNKNOWN = Family(BlockLayers(ATTENTION))
SPELLINGS = {"pixart": "pixart_sigma", "z-image": "z_image"}
