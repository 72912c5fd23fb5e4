"""How Stable Diffusion's families call their UNet, and the ControlNet beside it."""

import math
from typing import Any

from torch import Tensor

from tunerd_trainer.models.families.clip import ClipFamily
from tunerd_trainer.models.family import DenoiserInput, Pipeline, Text, text_length
from tunerd_trainer.models.modules import Modules


class UNetFamily(ClipFamily):
    def card_setup(self) -> list[str]:
        if self.max_chunks == 1:
            return []
        return [f"# diffusers reads a prompt's first {self.chunk_length} tokens. Training read more, as ComfyUI does."]

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        """The pipeline needs both prompts at one length. Cross-attention gives the same for a repeated sequence."""
        length = math.lcm(text_length(text), text_length(negative))
        text, negative = (
            each | {"prompt_embeds": each["prompt_embeds"].repeat(1, length // text_length(each), 1)}
            for each in (text, negative)
        )
        return super().sample(pipeline, text, negative, **options)


def call_unet(modules: Modules, inputs: DenoiserInput, **more: Any) -> Tensor:
    arguments = {"encoder_hidden_states": inputs.text["prompt_embeds"], "return_dict": False, **more}
    if "controlnet" in modules:
        image = (inputs.paired["control"] / 255).to(inputs.latents.dtype)
        down, middle = modules["controlnet"](inputs.latents, inputs.timesteps, controlnet_cond=image, **arguments)
        arguments |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    prediction: Tensor = modules.denoiser(inputs.latents, inputs.timesteps, **arguments)[0]
    return prediction
