"""The learning rate, as a function of the step."""

import math
from collections.abc import Callable

from tunerd_proto.v1.spec_pb2 import OptimizerSpec

# The share of the peak rate, from the share of the steps after the warm-up that are done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def learning_rate(spec: OptimizerSpec, step: int, total_steps: int) -> float:
    """The rate of the step that follows `step` done ones. Warm-up starts above 0, so that no batch is wasted."""
    if step < spec.warmup_steps:
        return spec.learning_rate * (step + 1) / spec.warmup_steps
    return spec.learning_rate * SCHEDULES[spec.schedule]((step - spec.warmup_steps) / (total_steps - spec.warmup_steps))
