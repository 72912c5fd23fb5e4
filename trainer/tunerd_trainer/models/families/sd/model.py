from torch import Tensor

from tunerd_trainer.models.families.unet import call_unet
from tunerd_trainer.models.family import DenoiserInput, Family, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class SD(Family):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens, _ = pipeline.encode_prompt(caption, pipeline.text_encoder.device, 1, do_classifier_free_guidance=False)
        return {"prompt_embeds": tokens}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        configs = self.layout.configs
        return {"prompt_embeds": (configs["tokenizer"]["model_max_length"], configs["text_encoder"]["hidden_size"])}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        return call_unet(modules, inputs)
