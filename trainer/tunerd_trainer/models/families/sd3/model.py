import torch
from torch import Tensor

from tunerd_trainer.models.families.clip import ClipFamily, Encoders
from tunerd_trainer.models.family import DenoiserInput, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class SD3(ClipFamily):
    def frozen_text(self, pipeline: Pipeline, caption: str) -> Text:
        has_t5 = "text_encoder_3" in self.layout.configs
        return {"prompt_embeds": self.encode_with_t5(pipeline, caption)} if has_t5 else {}

    def example_frozen_text(self, samples: int, dtype: torch.dtype) -> Text:
        shape = (samples, self.spec.max_text_tokens, self.layout.denoiser["joint_attention_dim"])
        return {"prompt_embeds": torch.zeros(shape, dtype=dtype)} if "text_encoder_3" in self.layout.configs else {}

    def run_clip(self, encoders: Encoders, text: Text) -> Text:
        """Without T5, zeros take the place of its tokens, as in the stock pipeline."""
        outputs, width = self.clip_outputs(encoders, text), self.layout.denoiser["joint_attention_dim"]
        clip = self.hidden_states(outputs)
        t5 = text.get("prompt_embeds", clip.new_zeros(len(clip), self.spec.max_text_tokens, width))
        tokens = torch.cat([torch.nn.functional.pad(clip, (0, width - clip.shape[-1])), t5], dim=1)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": torch.cat([each.text_embeds for each in outputs], -1)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        configs = self.layout.configs
        tokens = self.chunk_length + self.spec.max_text_tokens
        pooled = configs["text_encoder"]["projection_dim"] + configs["text_encoder_2"]["projection_dim"]
        return {
            "prompt_embeds": (tokens, self.layout.denoiser["joint_attention_dim"]),
            "pooled_prompt_embeds": (pooled,),
        }

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        prediction: Tensor = modules.denoiser(
            hidden_states=inputs.latents,
            timestep=inputs.timesteps,
            encoder_hidden_states=inputs.text["prompt_embeds"],
            pooled_projections=inputs.text["pooled_prompt_embeds"],
            return_dict=False,
        )[0]
        return prediction
