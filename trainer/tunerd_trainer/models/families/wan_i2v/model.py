from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.models.families.wan.facts import TIME_FACTOR
from tunerd_trainer.models.families.wan.model import Wan
from tunerd_trainer.models.family import DenoiserInput, Pipeline, Text, Vae

FIRST_FRAME, IMAGE_TOKENS = "first_frame", "image_embeds"


class WanImageToVideo(Wan):
    """Beside the noisy latents, the denoiser gets those of a clip that is grey after its first frame.

    Wan 2.1 also attends to that frame's CLIP tokens.
    """

    def condition_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        shapes = {FIRST_FRAME: self.latent_shape(shape)}
        if clip := self.layout.configs.get("image_encoder"):
            shapes[IMAGE_TOKENS] = (1 + (clip["image_size"] // clip["patch_size"]) ** 2, clip["hidden_size"])
        return shapes

    def encode_conditions(
        self, vae: Vae, parts: Mapping[str, Any], pixels: Tensor, first: Image.Image
    ) -> dict[str, Tensor]:
        pixels[:, :, 1:] = 0
        conditions = {FIRST_FRAME: self.encode_image(vae, pixels)[0][0]}
        if parts:
            inputs = parts["image_processor"](images=first, return_tensors="pt").to(pixels.device)
            conditions[IMAGE_TOKENS] = parts["image_encoder"](**inputs, output_hidden_states=True).hidden_states[-2][0]
        return conditions

    def visual_arguments(self, inputs: DenoiserInput) -> dict[str, Tensor]:
        latents, tokens = inputs.latents, inputs.paired.get(IMAGE_TOKENS)
        is_given = latents.new_zeros(len(latents), TIME_FACTOR, *latents.shape[2:])
        is_given[:, :, 0].fill_(1)
        channels = torch.cat([latents, is_given, inputs.paired[FIRST_FRAME].to(latents.dtype)], dim=1)
        image = {} if tokens is None else {"encoder_hidden_states_image": tokens.to(latents.dtype)}
        return {"hidden_states": channels, **image}

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        """Crops the first frame as in training. The pipeline would stretch it."""
        (image,) = options.pop("image")
        first = ImageOps.fit(image, (options["width"], options["height"]), Image.Resampling.LANCZOS)
        return super().sample(pipeline, text, negative, image=first, **options)
