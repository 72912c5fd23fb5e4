"""Translates sample prompts that each have their own size and sampler settings, which tunerd's prompts share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tunerd.importing.translation import TRANSLATED, Settings

SIZE_STEP = 64  # Every family can generate at a multiple of this.


def nearest_side(pixels: float) -> int:
    return max(1, round(pixels / SIZE_STEP)) * SIZE_STEP


def split_prompt(line: str) -> tuple[str, dict[str, str]]:
    """Splits a line such as `a fox --w 768 --n blurry` into the prompt and its options."""
    prompt, *options = re.split(r"\s--(?=\w)", line)
    parts = (option.strip().partition(" ") for option in options)
    return prompt.strip(), {name: value.strip() for name, _, value in parts}


def put_samples(run: Settings, samples: Sequence[Settings], keys: Mapping[str, str]) -> None:
    """Each sample has a `prompt`, a `width` and a `height`. `keys` maps its other settings to keys of `validation`."""
    shared: dict[str, Any] = {"validation.prompts": [sample.text("prompt") for sample in samples]}
    for sample in samples:
        sample.note(TRANSLATED, "validation.prompts", "prompt")
        sides = (nearest_side(sample.number(side)) for side in ("width", "height"))
        sample.share(shared, "validation.resolution", "x".join(map(str, sides)), "width", "height")
        for name in filter(sample.text, keys):
            read = sample.text if keys[name] == "negative_prompt" else sample.number
            sample.share(shared, f"validation.{keys[name]}", read(name), name)
    for key, value in shared.items():
        run.put(key, value)
