"""Translates sample prompts that each have their own size and sampler settings, which tunerd's prompts share."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunerd.importing.translation import TRANSLATED, UNSUPPORTED, Settings

SIZE_STEP = 64  # Every family can generate at a multiple of this.


def nearest_side(pixels: float) -> int:
    return max(1, round(pixels / SIZE_STEP)) * SIZE_STEP


def validation_for(samples: Sequence[Settings], keys: Mapping[str, str]) -> dict[str, Any]:
    """Each sample has a `prompt`, a `width` and a `height`. `keys` maps its other settings to keys of `validation`."""
    validation: dict[str, Any] = {"prompts": [sample.text("prompt") for sample in samples]}
    for sample in samples:
        sample.note(TRANSLATED, "validation.prompts", "prompt")
        sides = (nearest_side(sample.number(side)) for side in ("width", "height"))
        _share(sample, validation, "resolution", "x".join(map(str, sides)), "width", "height")
        for name, key in keys.items():
            if sample.text(name):
                read = sample.text if key == "negative_prompt" else sample.number
                _share(sample, validation, key, read(name), name)
    return validation


def _share(sample: Settings, validation: dict[str, Any], key: str, value: Any, *names: str) -> None:
    if validation.setdefault(key, value) == value:
        sample.note(TRANSLATED, f"validation.{key}", *names)
    else:
        sample.note(UNSUPPORTED, f"all prompts share one validation.{key}, which is an earlier prompt's", *names)
