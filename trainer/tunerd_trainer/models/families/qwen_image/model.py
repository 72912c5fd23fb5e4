from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift
from torch import Tensor

from tunerd_trainer.models.families.qwen_image.facts import PATCH
from tunerd_trainer.models.families.qwen_vae import QwenVaeFamily
from tunerd_trainer.models.families.tokens import masked_text, patchify, unpatchify
from tunerd_trainer.models.family import DenoiserInput, LoadTokenizer, Pipeline, Text, text_length
from tunerd_trainer.models.modules import Modules

CLOSING_TOKENS = 5  # Qwen's chat template ends the user's turn and opens the assistant's with these.


class QwenImage(QwenVaeFamily):
    default_guidance = 4.0

    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        return {"prompt_embeds": pipeline.encode_prompt(caption, max_sequence_length=self.spec.max_text_tokens)[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.denoiser["joint_attention_dim"])}

    def template_tokens(self, tokenizer: LoadTokenizer) -> int:
        return CLOSING_TOKENS

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        images, (tokens, mask) = (inputs.latents, *inputs.references), masked_text(inputs)
        patches = modules.denoiser(
            hidden_states=patchify(images, PATCH),
            timestep=inputs.timesteps / 1000,
            encoder_hidden_states=tokens,
            encoder_hidden_states_mask=mask,
            img_shapes=[[(1, each.shape[2] // PATCH, each.shape[3] // PATCH) for each in images]] * len(tokens),
            return_dict=False,
        )[0]
        return unpatchify(patches, inputs.latents.shape[2], inputs.latents.shape[3], PATCH)

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        """Samples as the stock pipelines do. Those that edit would rescale every reference to a megapixel."""
        scheduler, vae, example = pipeline.scheduler, pipeline.vae, text["prompt_embeds"]
        modules = Modules({"transformer": pipeline.transformer})
        guidance = options.get("guidance_scale", self.default_guidance)
        pixels = (VaeImageProcessor(do_resize=False).preprocess(each) for each in options.get("image", ()))
        references = tuple(self.encode_image(vae, each.to(vae.device, vae.dtype))[0].to(example) for each in pixels)
        shape = (1, self.layout.latents.channels, *self.latent_size(options))
        latents = torch.randn(shape, generator=options["generator"], dtype=example.dtype).to(example.device)
        self._set_timesteps(scheduler, latents, options["num_inference_steps"])

        def predict(text: Text, timestep: Tensor) -> Tensor:
            no_framing = timestep.new_zeros(1, 6)
            inputs = DenoiserInput(latents, timestep[None], text, no_framing, {}, references, (text_length(text),))
            return self.denoise(modules, inputs)

        for timestep in scheduler.timesteps:
            prediction = predict(text, timestep)
            if guidance > 1:
                prediction = self.guided(prediction, predict(negative, timestep), guidance)
            latents = scheduler.step(prediction, timestep, latents).prev_sample.to(example.dtype)
        return latents

    def guided(self, prediction: Tensor, negative: Tensor, guidance: float) -> Tensor:
        """Each token of the guided prediction is scaled back to the length that it had without guidance."""
        plain, guided = (
            patchify([each], PATCH) for each in (prediction, negative + guidance * (prediction - negative))
        )
        rescaled = guided * (plain.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))
        return unpatchify(rescaled, prediction.shape[2], prediction.shape[3], PATCH)

    def card_arguments(self, arguments: dict[str, str]) -> dict[str, str]:
        """The pipeline's `guidance_scale` does nothing, and it uses guidance only if it has a negative prompt."""
        renamed = {key.replace("guidance_scale", "true_cfg_scale"): value for key, value in arguments.items()}
        is_guided = float(renamed.get("true_cfg_scale", self.default_guidance)) > 1
        return renamed | {"negative_prompt": renamed.get("negative_prompt", '""')} if is_guided else renamed

    def _set_timesteps(self, scheduler: Any, latents: Tensor, steps: int) -> None:
        config, tokens = scheduler.config, latents[0, 0].numel() // self.layout.token_side**2
        mu = calculate_shift(
            tokens, config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift
        )
        sigmas = self.layout.index.get("sample_sigmas") or np.linspace(1, 1 / steps, steps)
        scheduler.set_timesteps(sigmas=sigmas, mu=mu, device=latents.device)
        scheduler.set_begin_index(0)
