"""Turns modules on the meta device into ones that run on fake tensors."""

import torch
from torch import Tensor, nn

from tunerd_trainer.models.deferred_casts import loaded_dtype


def as_loaded(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Gives a skeleton the dtypes that loading it in `dtype` would."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(loaded_dtype(model, dtype, name))
    return model


def make_fake(model: nn.Module) -> None:
    """Uses fake CPU tensors, because attention and autocast behave as on a GPU there, but not on the meta device."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, _fake(buffer))
        for name, value in list(vars(module).items()):  # Some rotary embeddings keep their tables as plain attributes.
            if isinstance(value, Tensor):
                setattr(module, name, _fake(value))
            elif isinstance(value, list) and value and all(isinstance(each, Tensor) for each in value):
                setattr(module, name, list(map(_fake, value)))


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype)
