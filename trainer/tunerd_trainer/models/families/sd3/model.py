import torch
from torch import Tensor

from tunerd_trainer.models.family import DenoiserInput, Family, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class SD3(Family):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        if "text_encoder_3" not in self.layout.configs:
            return self._encode_without_t5(pipeline, caption)
        tokens, _, pooled, _ = pipeline.encode_prompt(
            caption, None, None, do_classifier_free_guidance=False, max_sequence_length=self.spec.max_text_tokens
        )
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        configs = self.layout.configs
        tokens = configs["tokenizer"]["model_max_length"] + self.spec.max_text_tokens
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

    def _encode_without_t5(self, pipeline: Pipeline, caption: str) -> Text:
        """Zeros take the place of T5's tokens, as in the stock pipeline, which needs its denoiser to size them."""
        clips = ((pipeline.tokenizer, pipeline.text_encoder), (pipeline.tokenizer_2, pipeline.text_encoder_2))
        options = {"padding": "max_length", "max_length": pipeline.tokenizer_max_length, "truncation": True}
        outputs = [
            clip(
                tokenizer(caption, return_tensors="pt", **options).input_ids.to(clip.device), output_hidden_states=True
            )
            for tokenizer, clip in clips
        ]
        tokens = torch.cat([each.hidden_states[-2] for each in outputs], dim=-1)
        padding = (0, self.layout.denoiser["joint_attention_dim"] - tokens.shape[-1], 0, self.spec.max_text_tokens)
        pooled = torch.cat([each.text_embeds for each in outputs], dim=-1)
        return {"prompt_embeds": torch.nn.functional.pad(tokens, padding), "pooled_prompt_embeds": pooled}
