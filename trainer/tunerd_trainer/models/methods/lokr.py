"""Trains a LoKr, as LyCORIS defines it: a layer's weight gains the Kronecker product of a small and a large factor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lokr.layer import factorization
from torch import Tensor, nn

from tunerd_trainer.models.lora_contents import rank_for_full_matrix
from tunerd_trainer.models.methods.adapter import Adapter
from tunerd_trainer.models.methods.lora_export import plain_alpha
from tunerd_trainer.models.methods.lora_files import Kronecker, LoraFile
from tunerd_trainer.models.methods.targets import place_of
from tunerd_trainer.models.modules import Modules


class LokrLayer(nn.Module):
    """Applies the factors one after the other. PEFT's layer builds their product, which is as large as the weight.

    The parameters have LyCORIS's names. The large factor is `lokr_w2`, or `lokr_w2_a @ lokr_w2_b` at a low rank.
    """

    def __init__(self, base: Any, small: Sequence[int], rank: int, alpha: float, dtype: torch.dtype) -> None:
        super().__init__()
        rows, columns, *kernel = base.weight.shape
        rows, columns = rows // small[0], columns // small[1]

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(shape, dtype=dtype, device=base.weight.device))

        self.base_layer, self.dropout, self._disable_adapters = base, nn.Dropout(0), False
        self.is_full, self.group_shape = rank >= rank_for_full_matrix(rows, columns), (columns, *kernel)
        self.scale = 1 if self.is_full else alpha / rank
        self.lokr_w1 = zeros(*small)
        if self.is_full:
            self.lokr_w2 = zeros(rows, *self.group_shape)
        else:
            self.lokr_w2_a, self.lokr_w2_b = zeros(rows, rank), zeros(rank, math.prod(self.group_shape))

    @property
    def weight(self) -> Any:  # Some models ask for its dtype.
        return self.base_layer.weight

    @property
    def in_features(self) -> int:  # SDXL's pipeline asks for it.
        return int(self.base_layer.in_features)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.weight.dtype)
        outputs: Tensor = self.base_layer(inputs)
        return (
            outputs if self._disable_adapters else outputs + self._change(self.dropout(inputs)).reshape(outputs.shape)
        )

    def _change(self, inputs: Tensor) -> Tensor:
        """The large factor acts on each group of the input's channels, and the small one mixes the groups."""
        small = (self.lokr_w1 * self.scale).to(inputs.dtype)
        down = (self.lokr_w2 if self.is_full else self.lokr_w2_b).to(inputs.dtype).view(-1, *self.group_shape)
        if down.ndim == 2:
            hidden = nn.functional.linear(inputs.reshape(-1, down.shape[1]), down)
        else:
            groups, base = inputs.reshape(-1, down.shape[1], *inputs.shape[2:]), self.base_layer
            hidden = nn.functional.conv2d(groups, down, None, base.stride, base.padding, base.dilation)
        mixed = torch.einsum("oi,nir...->nor...", small, hidden.unflatten(0, (-1, small.shape[1])))
        return mixed if self.is_full else torch.einsum("cr,nor...->noc...", self.lokr_w2_a.to(mixed.dtype), mixed)


class Lokr(Adapter):
    def adapt(self, modules: Modules, names: Sequence[str], init: LoraFile, dtype: torch.dtype) -> None:
        lora = self.spec.lora
        for index, name in enumerate(names):
            network, own_name = place_of(modules, name)
            base: Any = network.get_submodule(own_name)
            given = init.weights.get(name)
            small = [factorization(side, lora.factor or -1)[0] for side in base.weight.shape[:2]]
            layer = LokrLayer(base, given.small.shape if given else small, lora.rank, plain_alpha(lora), dtype)
            layer.dropout.p = lora.dropout
            self.randomize(layer.lokr_w1, 2 * index)
            if not layer.is_full:
                self.randomize(layer.lokr_w2_a, 2 * index + 1)
            if given:
                _start_from(given, layer)
            network.set_submodule(own_name, layer)


def _start_from(given: Kronecker, layer: LokrLayer) -> None:
    layer.lokr_w1.copy_(given.small / layer.scale)
    if layer.is_full:
        layer.lokr_w2.copy_((given.down if given.up is None else given.up @ given.down).view_as(layer.lokr_w2))
    else:
        assert given.up is not None  # Or else the rank would have been refused as too low.
        layer.lokr_w2_a[:, : len(given.down)].copy_(given.up)
        layer.lokr_w2_b[: len(given.down)].copy_(given.down)
