"""Schedule-free AdamW (Defazio et al., 2024, "The Road Less Scheduled")."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

AVERAGE = "average"  # The key of x in a weight's state.
EPSILON = 1e-8
WEIGHTS_AT_ONCE = 32  # An update needs a temporary copy of this many tensors.


class ScheduleFreeAdamW(Optimizer):
    """In the paper's terms: z takes Adam's steps without momentum, and the result x is an average of all the z so far.

    The weights hold y = (1 - beta1) z + beta1 x, where the gradient is taken. The state holds x, so that reading the
    result takes no arithmetic. z follows from the two, so the state is no larger than AdamW's.
    """

    def __init__(self, weights: list[Tensor], lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        counters = {"step": 0, "peak_rate": 0.0, "averaged_steps": 0.0}
        super().__init__(weights, {"lr": lr, "betas": betas, "weight_decay": weight_decay, **counters})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        step, share = self._count_step()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in (each for each in weights if each not in self.state):
                self.state[weight] = {AVERAGE: weight.clone(), "exp_avg_sq": torch.zeros_like(weight)}
            for start in range(0, len(weights), WEIGHTS_AT_ONCE):
                self._update(weights[start : start + WEIGHTS_AT_ONCE], group, step, share)

    def _count_step(self) -> tuple[int, float]:
        """Returns the step's number and its share of the average. The first group counts for all.

        A step is weighted by the square of the highest rate so far, as in the authors' code. So a warm-up counts for
        little, and x keeps moving after the rate is lowered.
        """
        first = self.param_groups[0]
        if first["lr"] > first["peak_rate"]:
            first["averaged_steps"] *= (first["peak_rate"] / first["lr"]) ** 2
            first["peak_rate"] = first["lr"]
        first["step"] += 1
        first["averaged_steps"] += 1
        return first["step"], 1 / first["averaged_steps"]

    def _update(self, weights: list[Any], group: dict[str, Any], step: int, share: float) -> None:
        beta1, beta2 = group["betas"]
        gradients = [weight.grad for weight in weights]
        averages, squares = ([self.state[weight][key] for weight in weights] for key in (AVERAGE, "exp_avg_sq"))
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)

        directions = torch._foreach_div(squares, 1 - beta2**step)
        torch._foreach_sqrt_(directions)
        torch._foreach_add_(directions, EPSILON)
        torch._foreach_reciprocal_(directions)
        torch._foreach_mul_(directions, gradients)
        torch._foreach_add_(directions, weights, alpha=group["weight_decay"])

        torch._foreach_lerp_(weights, averages, -beta1 / (1 - beta1))  # From y to z.
        torch._foreach_add_(weights, directions, alpha=-group["lr"])
        torch._foreach_lerp_(averages, weights, share)
        torch._foreach_lerp_(weights, averages, beta1)  # From z to y.
