"""All of a run's random numbers. Each use gets its own keyed generator, so there is no RNG state to save."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """The values are part of what a seed means: never renumber them."""

    ORDER = 1
    CAPTION_DROPOUT = 2
    LATENT = 3
    NOISE = 4
    TIME = 5
    LIBRARIES = 6
    ADAPTER = 7
    HELD_OUT = 8
    VIEW = 9
    SPLIT = 10
    NOISE_OFFSET = 11
    TAGS = 12
    SHARDS = 13
    GROUP = 14


def generator(seed: int, purpose: Purpose, major: int = 0, minor: int = 0) -> np.random.Generator:
    """`major` and `minor` are usually the step and slot. Philox increments its first word, so streams never overlap."""
    key = np.array([seed, purpose], dtype=np.uint64)
    return np.random.Generator(np.random.Philox(key=key, counter=[0, 0, minor, major]))
