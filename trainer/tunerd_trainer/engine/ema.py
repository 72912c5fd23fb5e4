"""An exponential moving average of the trained weights."""

import torch
from torch import Tensor


class Ema:
    """Stored in fp32, since a narrower dtype would round the small updates away."""

    def __init__(self, weights: dict[str, Tensor], decay: float) -> None:
        self._decay = decay
        self.tensors = {name: weight.detach().to(torch.float32, copy=True) for name, weight in weights.items()}

    @torch.no_grad()
    def update(self, latest: dict[str, Tensor], steps_done: int) -> None:
        """`steps_done` excludes this step. The decay warms up, so that the initial weights are soon forgotten."""
        share = 1 - min(self._decay, (1 + steps_done) / (10 + steps_done)) if steps_done else 1
        weights, emas = [latest[name] for name in self.tensors], list(self.tensors.values())
        if all(weight.dtype == torch.float32 for weight in weights):
            torch._foreach_lerp_(emas, weights, share)
        else:
            for ema, weight in zip(emas, weights, strict=True):
                ema.lerp_(weight.float(), share)
