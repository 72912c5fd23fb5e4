"""How much disk the weights of a run's validated steps may take, and which of them stay when that is full."""

import math
from collections.abc import Sequence

from tunerd_proto.units import byte_count
from tunerd_proto.v1 import RunSpec

LARGE_METHODS, LARGE_METHODS_BUDGET = ("full", "controlnet"), "20GB"


def weights_budget(spec: RunSpec) -> float:
    """In bytes. Raises `ValueError` if the spec's is not a size."""
    budget = spec.checkpoint.weights_budget or (LARGE_METHODS_BUDGET if spec.method in LARGE_METHODS else "")
    return byte_count(budget) if budget else math.inf


def thinned(steps: Sequence[int], count: float) -> list[int]:
    """At most `count` of the ascending `steps`. The last stays, and the others are spread as evenly as possible."""
    kept = [0, *steps]
    while len(kept) - 1 > count:
        inner = range(1, len(kept) - 1)
        del kept[min(inner, key=lambda index: kept[index + 1] - kept[index - 1], default=-1)]
    return kept[1:]
