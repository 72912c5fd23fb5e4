"""The expert that a run does not train. Only generating needs it, so it takes the device's memory a block at a time."""

from typing import Any

import torch
from torch import nn

from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.modules import blocks_of


def load_idle_expert(model: BaseModel, part: str, placement: Placement) -> Any:
    """Its blocks stay memory-mapped, and each is copied to the device for the length of its forward pass."""
    expert = model.load_mapped(part, placement.compute)
    blocks = blocks_of(expert, model.layout.family.transformer_blocks)
    in_blocks = {layer for block in blocks for layer in block.modules()}
    for layer in set(expert.modules()) - in_blocks:
        layer._apply(lambda tensor: tensor.to(placement.device), recurse=False)
    for block in blocks:
        _copy_for_each_call(block, placement.device)
    return expert


def _copy_for_each_call(block: nn.Module, device: torch.device) -> None:
    on_host = {name: weight.detach() for name, weight in block.named_parameters()}

    def place(target: torch.device) -> None:
        for name, weight in on_host.items():
            owner, _, own_name = name.rpartition(".")
            block.get_submodule(owner)._parameters[own_name] = nn.Parameter(weight.to(target), requires_grad=False)

    block.register_forward_pre_hook(lambda *call: place(device))
    block.register_forward_hook(lambda *call: place(torch.device("cpu")))
