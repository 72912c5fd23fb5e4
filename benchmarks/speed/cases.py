"""What every side trains: random weights in the real architectures, at full size on CUDA."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support import models
from tests.support.data import write_images
from tests.support.full_sizes import FULL_SIZES, full_size_configs

NAMES = ("tiny", "sd3", "flux", "sdxl")
RANK, TARGETS, RATE = 16, ("to_q", "to_k", "to_v", "to_out.0"), 1e-4
WARM_STEPS = 3

# Large enough for the denoiser to dominate on a CPU.
MEDIUM_DENOISERS = {
    "sd3": {
        "sample_size": 32,
        "num_layers": 8,
        "attention_head_dim": 64,
        "num_attention_heads": 6,
        "caption_projection_dim": 384,
        "pos_embed_max_size": 32,
        "dual_attention_layers": [],
    },
    "flux": {
        "num_layers": 3,
        "num_single_layers": 6,
        "attention_head_dim": 128,
        "num_attention_heads": 3,
        "axes_dims_rope": [16, 56, 56],
    },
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
    steps: int  # Those that are timed, after WARM_STEPS.
    parameters: int
    changes: tuple[str, ...] = ()  # KEY=VALUE, for tunerd's spec alone.

    @property
    def dtype(self):
        return torch.bfloat16 if self.device == "cuda" else torch.float32


@dataclass(frozen=True)
class Measured:
    seconds: float  # Of a step, with all that comes between two.
    memory: int
    data_share: float = 0
    checkpoint_seconds: float = 0


def build(name, device, folder):
    family = "sd3" if name == "tiny" else name
    denoiser, model = "unet" if family == "sdxl" else "transformer", folder / "model"
    if name == "tiny":
        models.build(family, model)
        side, batch_size, tokens, steps = 32, 2, models.TEXT_TOKENS, 300
    elif device == "cuda":
        write_full_size(family, folder, device)
        side, batch_size, tokens, steps = 1024, 1, 256, 20
    else:
        _draw_weights(models.build(family, model), denoiser, MEDIUM_DENOISERS[family], device, torch.float32)
        side, batch_size, tokens, steps = 128, 2, 148, 20
    write_images(folder / "images", [(2 * side, 2 * side)] * 16)
    with torch.device("meta"):
        parameters = _from_config(model, denoiser, {}).num_parameters()
    return Case(folder, device, side, batch_size, None if family == "sdxl" else tokens, steps, parameters)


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
