import torch
from torch import Tensor

from tunerd_trainer.models.families.clip import Encoders, joined_chunks
from tunerd_trainer.models.families.unet import UNetFamily, call_unet
from tunerd_trainer.models.family import DenoiserInput, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class SDXL(UNetFamily):
    def frozen_text(self, pipeline: Pipeline, caption: str) -> Text:
        return {"is_zeroed": torch.tensor([[not caption and pipeline.config.force_zeros_for_empty_prompt]])}

    def example_frozen_text(self, samples: int, dtype: torch.dtype) -> Text:
        return {"is_zeroed": torch.zeros(samples, 1, dtype=torch.bool)}

    def run_clip(self, encoders: Encoders, text: Text) -> Text:
        outputs = self.clip_outputs(encoders, text)
        tokens = joined_chunks(self.hidden_states(outputs), text)
        pooled = joined_chunks(outputs[1].text_embeds, text)[:, 0]  # The first chunk's, as in ComfyUI.
        is_zeroed = text["is_zeroed"].to(tokens.device)
        return {
            "prompt_embeds": tokens.masked_fill(is_zeroed[..., None], 0),
            "pooled_prompt_embeds": pooled.masked_fill(is_zeroed, 0),
        }

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        configs = self.layout.configs
        width = configs["text_encoder"]["hidden_size"] + configs["text_encoder_2"]["hidden_size"]
        tokens = (self.max_chunks * self.chunk_length, width)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": (configs["text_encoder_2"]["projection_dim"],)}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        added = {"text_embeds": inputs.text["pooled_prompt_embeds"], "time_ids": inputs.framing}
        return call_unet(modules, inputs, added_cond_kwargs=added)
