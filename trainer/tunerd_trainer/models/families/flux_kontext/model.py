from typing import Any

from torch import Tensor

from tunerd_trainer.models.families.flux.model import Flux
from tunerd_trainer.models.family import Pipeline, Text


class FluxKontext(Flux):
    def pipeline(self, **parts: Any) -> Pipeline:
        """The stock pipeline gives the VAE a reference in the denoiser's dtype, but beside fp16 the VAE is in fp32."""
        pipeline = super().pipeline(**parts)
        encode = pipeline._encode_vae_image
        pipeline._encode_vae_image = lambda image, generator: encode(image.to(parts["vae"].dtype), generator).to(image)
        return pipeline

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        # Otherwise the pipeline would scale the result and the reference to about a megapixel.
        sizes = {"max_area": options["width"] * options["height"], "_auto_resize": False}
        return super().sample(pipeline, text, negative, **options, **sizes)

    def card_arguments(self, arguments: dict[str, str]) -> dict[str, str]:
        if "width" not in arguments:
            return arguments
        return arguments | {"max_area": f"{arguments['width']} * {arguments['height']}"}
