"""The one place that decides the dtype and device of every part."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.choices import ADAPTERS

# Random numbers are sampled here, batches and snapshots are built here, and weights wait here to be quantized.
HOST = torch.device("cpu")

# The compute dtype, and the dtype of the trained weights.
PRECISIONS = {
    "fp32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.float32),
    "fp16": (torch.float16, torch.float32),
    "pure-bf16": (torch.bfloat16, torch.bfloat16),
}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    compute: torch.dtype  # Also the dtype of frozen weights, the text encoders and their cached output.
    trained: torch.dtype
    image_encoder: torch.dtype = torch.float32  # Latents are made once and trained on many times.
    # An adapter casts its own weights. Autocast on CUDA would run the norms in fp32 and keep their inputs so.
    trains_adapter: bool = False

    @classmethod
    def of(cls, spec: RunSpec, device: str) -> "Placement":
        return cls(torch.device(device), *PRECISIONS[spec.precision], trains_adapter=spec.method in ADAPTERS)

    @property
    def image_decoder(self) -> torch.dtype:
        """SDXL's VAE overflows in fp16; bf16 has fp32's range."""
        return torch.bfloat16 if self.compute == torch.bfloat16 else torch.float32

    @property
    def autocasts(self) -> bool:
        return self.compute != self.trained and not self.trains_adapter

    def autocast(self) -> AbstractContextManager[object]:
        """Autocast's cache is off: it keeps a 16-bit copy of every trained weight, even with gradient checkpointing."""
        return torch.autocast(self.device.type, self.compute, cache_enabled=False) if self.autocasts else nullcontext()

    def gradient_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.compute == torch.float16)
