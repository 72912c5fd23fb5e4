"""Reads nested settings, and names each value in them."""

import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError


def leaves(values: Mapping[Any, Any], *, whole: Collection[str] = (), into_lists: bool = False) -> dict[str, Any]:
    """Keys each value by its dotted name, so that each gets a note of its own. The names in `whole` are not split.

    A list of tables is always numbered; with `into_lists`, so is any list.
    """
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_numbered = isinstance(value, list) and (into_lists or any(isinstance(each, Mapping) for each in value))
        if value and name not in whole and (is_numbered or isinstance(value, Mapping)):
            inner = leaves(dict(enumerate(value)) if is_numbered else value, into_lists=into_lists)
            flat |= {f"{name}.{key}": each for key, each in inner.items()}
        else:
            flat[str(name)] = value
    return flat


def is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, Mapping) for each in value)


def parse_toml(text: str, origin: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " Put a Windows path in 'single quotes'." if re.search(r"\\|hex", str(error)) else ""
        raise RefusedError(f"{origin}: {error}.{hint}") from None


def as_list(value: Any) -> list[Any]:
    """For a setting that takes one value or several."""
    return [each for each in (value if isinstance(value, list) else [value]) if each not in (None, "")]
