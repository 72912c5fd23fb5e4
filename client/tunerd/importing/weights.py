"""How other trainers' quantizations, offloading and adapters are written in a spec."""

import re
from collections.abc import Iterable, Mapping

from tunerd.importing.translation import UNSUPPORTED, Settings

NO_SUCH_ADAPTER = "tunerd has no such adapter; it has lora, dora and lokr"
LYCORIS_METHODS = {"lora": "lora", "locon": "lora", "lokr": "lokr"}
FULL_MATRIX_RANK = 4096  # The highest rank. A LoKr factor is split in two only if it is over twice as wide as the rank.


def quantize(settings: Settings, name: str, key: str, value: str, equivalents: Mapping[str, str]) -> None:
    """A format that tunerd lacks becomes one of about its size, so that the model still fits the card."""
    if value in equivalents:
        settings.put(key, equivalents[value], name)
    else:
        nearest = "nf4-bnb" if re.search(r"(?<!\d)[1-4](?!\d)", value) else "int8-quanto"
        settings.put(key, nearest)
        settings.note(UNSUPPORTED, f"{key} is {nearest} instead", name)


def put_offload(settings: Settings, names: Iterable[str]) -> None:
    """`names` are the settings that are on, of those that ask for offloading."""
    for name in names:
        settings.put("model.offload", True, name, how="which offloads as many blocks as it must")


def put_full_matrix(settings: Settings, *names: str) -> None:
    settings.put("lora.rank", FULL_MATRIX_RANK, *names, how="at which neither factor is low-rank")
