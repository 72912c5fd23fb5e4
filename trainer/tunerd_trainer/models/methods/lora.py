"""Trains a LoRA or a DoRA."""

from collections.abc import Sequence
from typing import Any

import peft
import torch

from tunerd_trainer.models.methods.adapter import Adapter
from tunerd_trainer.models.methods.lora_export import peft_config, plain_alpha
from tunerd_trainer.models.methods.lora_files import LoraFile
from tunerd_trainer.models.methods.lora_layer import ADAPTER, make_lean, row_norms, scale_columns
from tunerd_trainer.models.methods.targets import place_of
from tunerd_trainer.models.modules import Modules


class Lora(Adapter):
    def adapt(self, modules: Modules, names: Sequence[str], init: LoraFile, dtype: torch.dtype) -> None:
        places = {name: place_of(modules, name) for name in names}
        scales_columns = any(each.scales_columns for each in init.stored)  # PEFT has no such DoRA.
        for network in modules.values():
            config = peft_config(
                self.spec, plain_alpha(self.spec.lora), [own for each, own in places.values() if each is network]
            )
            config.use_dora &= not scales_columns
            peft.inject_adapter_in_model(config, network)
        make_lean(modules)
        for index, (name, (network, own_name)) in enumerate(places.items()):
            layer: Any = network.get_submodule(own_name)
            down, up = layer.lora_A.to(dtype)[ADAPTER].weight, layer.lora_B.to(dtype)[ADAPTER].weight
            self.randomize(down, 2 * index)
            if given := init.weights.get(name):
                down[: len(given.down)].copy_(given.down)
                up[:, : len(given.down)].copy_(given.up / layer.scaling[ADAPTER])
            start = given.magnitude if given else None
            if scales_columns:
                scale_columns(layer, start)
            elif layer.lora_magnitude_vector:
                magnitude = layer.lora_magnitude_vector.to(dtype)[ADAPTER].weight
                magnitude.copy_((row_norms(layer) if start is None else start).view_as(magnitude))
