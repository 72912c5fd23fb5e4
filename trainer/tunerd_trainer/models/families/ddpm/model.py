from typing import Any

import torch
from diffusers import DDIMScheduler
from torch import Tensor

from tunerd_trainer.models.family import DenoiserInput, Pipeline, PixelFamily, Text
from tunerd_trainer.models.modules import Modules


class DDPM(PixelFamily):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        return {}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        prediction: Tensor = modules.denoiser(inputs.latents, inputs.timesteps).sample
        return prediction

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        """Samples like `DDIMPipeline`, but at any size. The model's own sampler needs hundreds of steps."""
        unet, scheduler = pipeline.unet, DDIMScheduler.from_config(pipeline.scheduler.config)
        scheduler.set_timesteps(options["num_inference_steps"])
        shape = (1, self.layout.latents.channels, options["height"], options["width"])
        pixels = torch.randn(shape, generator=options["generator"]).to(unet.device)
        for timestep in scheduler.timesteps:
            prediction = unet(pixels.to(unet.dtype), timestep).sample
            pixels = scheduler.step(prediction.float(), timestep, pixels).prev_sample
        return pixels
