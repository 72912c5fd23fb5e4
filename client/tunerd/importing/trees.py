"""Names each value in nested settings."""

from collections.abc import Mapping
from typing import Any


def leaves(values: Mapping[Any, Any], prefix: str = "", *, into_lists: bool = False) -> dict[str, Any]:
    """Keys each value by its dotted name. A list of tables is always numbered; with `into_lists`, so is any list."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_numbered = isinstance(value, list) and (into_lists or any(isinstance(each, Mapping) for each in value))
        if value and (is_numbered or isinstance(value, Mapping)):
            flat |= leaves(dict(enumerate(value)) if is_numbered else value, f"{prefix}{name}.", into_lists=into_lists)
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def as_list(value: Any) -> list[Any]:
    """For a setting that takes one value or several."""
    return [each for each in (value if isinstance(value, list) else [value]) if each not in (None, "")]
