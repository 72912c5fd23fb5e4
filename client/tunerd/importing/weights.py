"""How other trainers' quantizations and full-matrix LoKrs are written in a spec."""

import re
from collections.abc import Mapping

from tunerd.importing.translation import UNSUPPORTED, Settings

FULL_MATRIX_RANK = 4096  # The highest rank. A LoKr factor is split in two only if it is over twice as wide as the rank.


def quantize(settings: Settings, name: str, key: str, value: str, equivalents: Mapping[str, str]) -> None:
    """A format that tunerd lacks becomes one of about its size, so that the model still fits the card."""
    if value in equivalents:
        settings.put(key, equivalents[value], name)
    else:
        nearest = "nf4-bnb" if re.search(r"(?<!\d)[1-4](?!\d)", value) else "int8-quanto"
        settings.put(key, nearest)
        settings.note(UNSUPPORTED, f"{key} is {nearest} instead", name)
