"""The image model whose embeddings give likeness, drift and copying.

It runs on the CPU in fp32, so that it takes no device memory from training, and scores alike on every device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from tunerd_trainer.core.files import key_of
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.models.digests import digests_of
from tunerd_trainer.models.scorer_files import fetch_scorer, fetch_scorer_configs, unusable
from tunerd_trainer.storage.allowed import AllowedPaths


@dataclass(frozen=True)
class Scorer:
    model: Any
    processor: Any
    digest: str  # Of the weights.

    @classmethod
    def load(cls, path: str, allowed: AllowedPaths, cache: Path, reporter: Reporter) -> "Scorer":
        files = fetch_scorer(path, allowed, reporter)
        model, loaded = transformers.AutoModel.from_pretrained(
            files[0].parent,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        # A ViT is often published without its pooler, which is not used here.
        if missing := sorted(name for name in loaded["missing_keys"] if not name.startswith("pooler.")):
            raise unusable(path, f"its files lack weights such as {missing[0]}")
        return cls(model, _processor(files[0].parent), key_of(*digests_of(files, cache, reporter).values()))

    @torch.no_grad()
    def embed(self, images: Sequence[Image.Image]) -> Tensor:
        """One row of length 1 for each image, so that a product of rows is their cosine similarity."""
        inputs = self.processor(list(images), return_tensors="pt").to(self.model.device)
        if hasattr(self.model, "get_image_features"):  # CLIP and SigLIP, which also have a text tower.
            features = self.model.get_image_features(**inputs).pooler_output
        elif hasattr(getattr(self.model, "embeddings", None), "cls_token"):  # As in DreamBooth's DINO score.
            features = self.model(**inputs).last_hidden_state[:, 0]
        else:
            features = self.model(**inputs).pooler_output
        return torch.nn.functional.normalize(features.flatten(1))

    def embed_clips(self, clips: Sequence[Sequence[Image.Image]]) -> Tensor:
        """A row for each clip: the direction of the mean of its frames' rows. An image is a clip of one frame."""
        rows = self.embed([frame for frames in clips for frame in frames]).split(list(map(len, clips)))
        return torch.nn.functional.normalize(torch.stack([each.mean(0) for each in rows]))


def check_scorer(path: str, allowed: AllowedPaths) -> None:
    """Embeds two images of different shapes on the meta device, which needs no weights."""
    folder = fetch_scorer_configs(path, allowed)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        Scorer(model.eval(), _processor(folder), "").embed([Image.new("RGB", (width, 64)) for width in (64, 96)])
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise unusable(path, f"{type(error).__name__}: {cause}") from error


def _processor(folder: Path) -> Any:
    """Always with Pillow, since torchvision, where it is installed, resizes a little differently."""
    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
