"""How the families with a UNet call it, and the ControlNet beside it."""

from typing import Any

from torch import Tensor

from tunerd_trainer.models.family import DenoiserInput
from tunerd_trainer.models.modules import Modules


def call_unet(modules: Modules, inputs: DenoiserInput, **more: Any) -> Tensor:
    arguments = {"encoder_hidden_states": inputs.text["prompt_embeds"], "return_dict": False, **more}
    if "controlnet" in modules:
        image = (inputs.paired["control"] / 255).to(inputs.latents.dtype)
        down, middle = modules["controlnet"](inputs.latents, inputs.timesteps, controlnet_cond=image, **arguments)
        arguments |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    prediction: Tensor = modules.denoiser(inputs.latents, inputs.timesteps, **arguments)[0]
    return prediction
