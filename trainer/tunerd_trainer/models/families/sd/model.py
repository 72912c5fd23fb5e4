from torch import Tensor

from tunerd_trainer.models.families.clip import Encoders, joined_chunks
from tunerd_trainer.models.families.unet import UNetFamily, call_unet
from tunerd_trainer.models.family import DenoiserInput, Text
from tunerd_trainer.models.modules import Modules


class SD(UNetFamily):
    def run_clip(self, encoders: Encoders, text: Text) -> Text:
        (output,) = self.clip_outputs(encoders, text)
        rows = output.last_hidden_state
        if self.clip_skip > 1:
            rows = encoders["text_encoder"].final_layer_norm(self.hidden_states([output]))
        return {"prompt_embeds": joined_chunks(rows, text)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.layout.configs["text_encoder"]["hidden_size"]
        return {"prompt_embeds": (self.max_chunks * self.chunk_length, width)}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        return call_unet(modules, inputs)

    def card_setup(self) -> list[str]:
        """This pipeline's own `clip_skip` fails with transformers 5."""
        skip = f"del pipeline.text_encoder.encoder.layers[{1 - self.clip_skip}:]  # Clip skip {self.clip_skip}."
        return [*super().card_setup(), *([skip] if self.clip_skip > 1 else [])]

    def card_arguments(self, arguments: dict[str, str]) -> dict[str, str]:
        return arguments
