import torch
from torch import Tensor

from tunerd_trainer.models.families.unet import call_unet
from tunerd_trainer.models.family import DenoiserInput, Family, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class SDXL(Family):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens, _, pooled, _ = pipeline.encode_prompt(caption, do_classifier_free_guidance=False)
        if not caption and pipeline.config.force_zeros_for_empty_prompt:
            tokens, pooled = torch.zeros_like(tokens), torch.zeros_like(pooled)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        configs = self.layout.configs
        width = configs["text_encoder"]["hidden_size"] + configs["text_encoder_2"]["hidden_size"]
        tokens = (configs["tokenizer"]["model_max_length"], width)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": (configs["text_encoder_2"]["projection_dim"],)}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        added = {"text_embeds": inputs.text["pooled_prompt_embeds"], "time_ids": inputs.framing}
        return call_unet(modules, inputs, added_cond_kwargs=added)
