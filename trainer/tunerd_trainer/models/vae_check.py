"""Checks that a single-file VAE fits the model. Such a file has no config, and SD 1's VAE has the shapes of SDXL's."""

from copy import deepcopy

import torch
from torch import Tensor

from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import RunSpec
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.sources import ModelSource, find_model
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths

# As a share of the latents' norm. Two unrelated encoders differ by more than 1, and a fine-tune by far less.
MAX_LATENT_ERROR = 0.5
SIDE = 128


def require_matching_vae(spec: RunSpec, allowed: AllowedPaths = ANYWHERE, *, may_download: bool) -> None:
    """Encodes one image with `model.vae` and with the model's own VAE, if it has one."""
    if not spec.model.vae or not (replaced := find_model(spec, allowed)).layout.is_in_single_file("vae"):
        return
    if not (own := _with_original_vae(spec, allowed)):
        return
    sources = (replaced, own)
    files = [source.files[name] for source in sources for name in source.layout.files_of("vae")]
    if not may_download and any(repository.bytes_to_fetch(name) for repository, name in files):
        return
    given, expected = (_latents(source, spec) for source in sources)
    if not (error := float((given - expected).norm() / expected.norm())) <= MAX_LATENT_ERROR:
        reason = f"{spec.model.vae} is for another model: its latents differ from the original VAE's by {error:.0%}."
        raise refusal("SHAPE_MISMATCH", reason, "Give a VAE of this model's family, or none.", field="model.vae")


def _with_original_vae(spec: RunSpec, allowed: AllowedPaths) -> ModelSource | None:
    plain = deepcopy(spec)
    plain.model.vae = ""
    try:
        return find_model(plain, allowed)
    except ProblemError as error:
        if error.problems[0].code != "MODEL_INCOMPLETE":
            raise
        return None


@torch.no_grad()
def _latents(source: ModelSource, spec: RunSpec) -> Tensor:
    layout = source.layout
    fetched = [*map(layout.config_name, layout.family.parts), *layout.files_of("vae")]
    model = BaseModel(Recipe(spec=spec, model=source.pinned(fetched, dict.fromkeys(layout.files, ""))))
    blobs = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    pixels = torch.nn.functional.interpolate(blobs, SIDE, mode="bilinear")
    latents: Tensor = model.load("vae", torch.float32, HOST).encode(pixels).latent_dist.mean
    return latents
