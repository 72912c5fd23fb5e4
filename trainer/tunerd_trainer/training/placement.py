"""The one place that decides the dtype and device of every part."""

from dataclasses import dataclass

import torch

from tunerd_proto.v1.spec_pb2 import RunSpec

COMPUTE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    compute: torch.dtype  # Also that of frozen weights, the text encoders and their cached output.
    trained: torch.dtype = torch.float32
    image_encoder: torch.dtype = torch.float32  # Latents are made once and trained on many times.

    @classmethod
    def of(cls, spec: RunSpec, device: str) -> "Placement":
        return cls(torch.device(device), COMPUTE_DTYPES[spec.precision])

    @property
    def image_decoder(self) -> torch.dtype:
        """SDXL's VAE overflows in fp16; bf16 has fp32's range."""
        return torch.bfloat16 if self.compute == torch.bfloat16 else torch.float32

    def autocast(self) -> torch.autocast:
        lowered = self.compute != torch.float32
        return torch.autocast(self.device.type, self.compute if lowered else None, enabled=lowered)

    def gradient_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.compute == torch.float16)
