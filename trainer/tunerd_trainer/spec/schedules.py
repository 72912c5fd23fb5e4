"""The learning rate, and whether a periodic task is due, as functions of the step."""

import math
from collections.abc import Callable

from tunerd_proto.v1 import OptimizerSpec

# Each maps progress after the warm-up (0 to 1) to a rate between min_learning_rate (0) and learning_rate (1).
SCHEDULES: dict[str, Callable[[float, OptimizerSpec], float]] = {
    "constant": lambda done, spec: 1.0,
    "linear": lambda done, spec: 1 - done,
    "cosine": lambda done, spec: (1 + math.cos(math.pi * done)) / 2,
    "cosine-with-restarts": lambda done, spec: (1 + math.cos(math.pi * (spec.cycles * done % 1))) / 2,
    "polynomial": lambda done, spec: math.pow(1 - done, spec.power),
    "sine": lambda done, spec: (1 + math.sin(2 * math.pi * spec.cycles * done)) / 2,
}
CYCLIC_SCHEDULES = ("cosine-with-restarts", "sine")


def learning_rate(spec: OptimizerSpec, step: int, total_steps: int) -> float:
    """The rate for the next step, once `step` steps are done. Warm-up starts above 0, so that no batch is wasted."""
    is_warming = step < spec.warmup_steps
    done = 0 if is_warming else (step - spec.warmup_steps) / (total_steps - spec.warmup_steps)
    minimum = spec.min_learning_rate
    rate = minimum + (spec.learning_rate - minimum) * SCHEDULES[spec.schedule](done, spec)
    return rate * (step + 1) / spec.warmup_steps if is_warming else rate


def is_due(every: int, step: int) -> bool:
    return every > 0 and step % every == 0
