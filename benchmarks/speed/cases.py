"""What every side trains: random weights in the real architectures."""

import importlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tests.support import models
from tests.support.data import write_images
from tests.support.full_sizes import FULL_SIZES, full_size_configs

RANK, TARGETS, RATE = 16, ("to_q", "to_k", "to_v", "to_out.0"), 1e-4
FLUX_WIDTH = {"attention_head_dim": 128, "num_attention_heads": 24, "axes_dims_rope": [16, 56, 56]}

# The transformers have their real widths and few layers.
SHALLOW_DENOISERS = {
    "sd3": {
        "sample_size": 32,
        "num_layers": 3,
        "attention_head_dim": 64,
        "num_attention_heads": 24,
        "caption_projection_dim": 1536,
        "pos_embed_max_size": 32,
        "dual_attention_layers": [],
    },
    "flux": FLUX_WIDTH | {"num_layers": 1, "num_single_layers": 2},
    "chroma": FLUX_WIDTH | {"num_layers": 1, "num_single_layers": 2},
    "sdxl": {
        "sample_size": 32,
        "block_out_channels": [96, 192, 384],
        "layers_per_block": 2,
        "norm_num_groups": 32,
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "attention_head_dim": [3, 3, 6],
        "transformer_layers_per_block": [1, 1, 3],
    },
}


@dataclass(frozen=True)
class Case:
    folder: Path  # Holds `model` and `images`.
    device: str
    side: int
    batch_size: int
    text_tokens: int | None
    steps: int = 1  # In each of a side's turns.
    parameters: int = 0

    @property
    def dtype(self):
        return torch.bfloat16 if self.device == "cuda" else torch.float32


def build(name, device, folder):
    family = "sd3" if name == "tiny" else name
    denoiser, model = "unet" if family == "sdxl" else "transformer", models.build(family, folder / "model")
    if name == "tiny":
        case = Case(folder, device, 32, 2, models.TEXT_TOKENS, steps=50)
    else:
        _draw_weights(model, denoiser, SHALLOW_DENOISERS[family], device, torch.float32)
        tokens = {"sdxl": None, "chroma": 512}.get(family, 148)
        side, steps = (512, 5) if device == "cuda" else (128, 1)  # The tiny VAE halves each side twice.
        case = Case(folder, device, side, 2 if family in ("sd3", "sdxl") else 1, tokens, steps)
    return _with_images(case, denoiser)


def build_full_size(family, device, folder):
    write_full_size(family, folder, device)
    case = Case(folder, device, 1024, 1, None if family == "sdxl" else 256, steps=3)
    return _with_images(case, "unet" if family == "sdxl" else "transformer")


def _with_images(case, denoiser):
    write_images(case.folder / "images", [(2 * case.side, 2 * case.side)] * 16)
    with torch.device("meta"):
        return replace(case, parameters=_from_config(case.folder / "model", denoiser, {}).num_parameters())


def write_full_size(family, folder, device):
    full_size_configs(family, models.build(family, folder / "tiny"), folder / "model")
    for part in FULL_SIZES[family]:
        _draw_weights(folder / "model", part, {}, device, torch.bfloat16)


def _draw_weights(model, part, changes, device, dtype):
    for stale in (model / part).glob("*.safetensors*"):
        stale.unlink()
    with torch.device(device):
        module = _from_config(model, part, changes)
    torch.nn.Module.to(module, dtype).save_pretrained(model / part)


def _from_config(model, part, changes):
    library, name = json.loads((model / "model_index.json").read_text())[part]
    config = json.loads((model / part / "config.json").read_text()) | changes
    config.pop("_use_default_values", None)
    kind = getattr(importlib.import_module(library), name)
    return kind.from_config(config) if library == "diffusers" else kind(kind.config_class.from_dict(config))
