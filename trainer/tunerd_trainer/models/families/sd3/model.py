from torch import Tensor

from tunerd_trainer.models.family import DenoiserInput, Family, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class SD3(Family):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens, _, pooled, _ = pipeline.encode_prompt(
            caption, None, None, do_classifier_free_guidance=False, max_sequence_length=self.spec.max_text_tokens
        )
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        configs = self.layout.configs
        tokens = configs["tokenizer"]["model_max_length"] + self.spec.max_text_tokens
        pooled = configs["text_encoder"]["projection_dim"] + configs["text_encoder_2"]["projection_dim"]
        return {"prompt_embeds": (tokens, configs["text_encoder_3"]["d_model"]), "pooled_prompt_embeds": (pooled,)}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        prediction: Tensor = modules.denoiser(
            hidden_states=inputs.latents,
            timestep=inputs.timesteps,
            encoder_hidden_states=inputs.text["prompt_embeds"],
            pooled_projections=inputs.text["pooled_prompt_embeds"],
            return_dict=False,
        )[0]
        return prediction
