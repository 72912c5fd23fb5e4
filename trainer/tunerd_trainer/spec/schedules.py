"""The learning rate, and whether a periodic task is due, as functions of the step."""

import math
from collections.abc import Callable

from tunerd_proto.internal import Rewarm
from tunerd_proto.v1 import OptimizerSpec

# Each maps progress after the warm-up (0 to 1) to a level: a rate from min_learning_rate (0) to learning_rate (1).
SCHEDULES: dict[str, Callable[[float, OptimizerSpec], float]] = {
    "constant": lambda done, spec: 1.0,
    "linear": lambda done, spec: 1 - done,
    "cosine": lambda done, spec: (1 + math.cos(math.pi * done)) / 2,
    "cosine-with-restarts": lambda done, spec: (1 + math.cos(math.pi * (spec.cycles * done % 1))) / 2,
    "polynomial": lambda done, spec: math.pow(1 - done, spec.power),
    "sine": lambda done, spec: (1 + math.sin(2 * math.pi * spec.cycles * done)) / 2,
}
CYCLIC_SCHEDULES = ("cosine-with-restarts", "sine")


def learning_rate(spec: OptimizerSpec, step: int, total_steps: int, rewarm: Rewarm | None = None) -> float:
    """The rate for the next step, once `step` steps are done. Warm-up starts above 0, so that no batch is wasted."""
    rate = rate_at_level(spec, level_at(spec, step, total_steps, rewarm))
    return rate * (step + 1) / spec.warmup_steps if step < spec.warmup_steps else rate


def level_at(spec: OptimizerSpec, step: int, total_steps: int, rewarm: Rewarm | None = None) -> float:
    """A rewarm holds back the level and not the rate, so that a new peak rate still applies at once."""
    done = 0 if step < spec.warmup_steps else (step - spec.warmup_steps) / (total_steps - spec.warmup_steps)
    level = SCHEDULES[spec.schedule](done, spec)
    if not rewarm or step >= rewarm.first_step + rewarm.steps or level <= rewarm.level:
        return level
    return rewarm.level + (level - rewarm.level) * (step + 1 - rewarm.first_step) / (rewarm.steps + 1)


def rate_at_level(spec: OptimizerSpec, level: float) -> float:
    return spec.min_learning_rate + (spec.learning_rate - spec.min_learning_rate) * level


def is_due(every: int, step: int) -> bool:
    return every > 0 and step % every == 0
