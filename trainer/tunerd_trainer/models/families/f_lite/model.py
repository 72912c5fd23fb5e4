from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tunerd_trainer.models.families.f_lite.denoiser import ROPE_SIDE, rotary_angles
from tunerd_trainer.models.families.f_lite.facts import shift_for
from tunerd_trainer.models.family import DenoiserInput, Family, Pipeline, Text, padded_tokens
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.models.objectives import shifted

TEXT_LAYER, DEFAULT_GUIDANCE = -8, 6.0


class FLite(Family):
    def pipeline(self, **parts: Any) -> Pipeline:
        return SimpleNamespace(**parts)

    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        encoder, tokens = pipeline.text_encoder, padded_tokens(pipeline, caption, self.spec.max_text_tokens)
        hidden = encoder(tokens.input_ids, output_hidden_states=True).hidden_states[TEXT_LAYER]
        embeddings = encoder.encoder.final_layer_norm(hidden).to(encoder.dtype)
        return {"prompt_embeds": embeddings if caption else torch.zeros_like(embeddings)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.configs["text_encoder"]["d_model"])}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        prediction: Tensor = modules.denoiser(inputs.latents, inputs.text["prompt_embeds"], inputs.timesteps / 1000)
        return prediction

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        steps, guidance = options["num_inference_steps"], options.get("guidance_scale", DEFAULT_GUIDANCE)
        height, width = (options[side] // self.layout.latents.factor for side in ("height", "width"))
        context = torch.cat([negative["prompt_embeds"], text["prompt_embeds"]])
        noise = torch.randn(1, self.layout.latents.channels, height, width, generator=options["generator"])
        latents = noise.to(context.device)
        for now, then in pairwise(shifted(step / steps, shift_for(height, width)) for step in range(steps, -1, -1)):
            both = latents.to(context.dtype).expand(2, -1, -1, -1)
            unguided, guided = pipeline.dit_model(both, context, latents.new_full([2], now)).float()
            latents = latents + (now - then) * unguided.lerp(guided, max(guidance, 1))
        return latents

    def derived_weights(self) -> dict[str, Tensor]:
        config = self.layout.denoiser
        head_dim, base = config["hidden_size"] // config["num_heads"], config.get("rope_base", 10_000)
        angles = rotary_angles(ROPE_SIDE, ROPE_SIDE, head_dim, base, torch.device("cpu"))
        return {"rope.freqs_hw_cos": angles.cos(), "rope.freqs_hw_sin": angles.sin()}
