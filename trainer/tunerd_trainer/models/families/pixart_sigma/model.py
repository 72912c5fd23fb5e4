from typing import Any

from torch import Tensor

from tunerd_trainer.models.families.tokens import masked_text, padded_alike
from tunerd_trainer.models.family import DenoiserInput, Family, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class PixArtSigma(Family):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens, mask, _, _ = pipeline.encode_prompt(
            caption, do_classifier_free_guidance=False, max_sequence_length=self.spec.max_text_tokens
        )
        return {"prompt_embeds": tokens[mask.bool()][None]}  # The denoiser masks the padding, so it can go.

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.configs["text_encoder"]["d_model"])}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        tokens, mask = masked_text(inputs)
        if tokens.shape[1] == 1:
            # An empty caption. A size of 1 would compile new graphs mid-run; attending to the token twice is the same.
            tokens, mask = tokens.repeat(1, 2, 1), None
        prediction: Tensor = modules.denoiser(
            inputs.latents,
            encoder_hidden_states=tokens,
            encoder_attention_mask=mask,
            timestep=inputs.timesteps,
            added_cond_kwargs={"resolution": None, "aspect_ratio": None},
            return_dict=False,
        )[0]
        return prediction[:, : inputs.latents.shape[1]]

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        text, negative = padded_alike((text, negative), "prompt_attention_mask")
        # Resolution binning would generate at a different size from the one requested.
        return super().sample(pipeline, text, negative, **options, negative_prompt=None, use_resolution_binning=False)
