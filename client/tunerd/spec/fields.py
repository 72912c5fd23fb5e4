"""Fills a protobuf message from dicts, lists and scalars, and reports every key or value that does not fit."""

import difflib
import os
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from tunerd_proto.v1 import Problem

PROMPT_LIBRARY = "validation.prompt_library"
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def fill(message: Any, values: Any, base: Path, path: str = "") -> Iterator[Problem]:
    """`base` is the folder that a relative prompt library path starts from."""
    fields = message.DESCRIPTOR.fields_by_name
    if isinstance(values, str | os.PathLike) and "path" in fields:
        values = {"path": values}
    if not isinstance(values, Mapping):
        needs = f"`{path}` needs keys under it" if path else "A spec needs keys"
        reason = f"{needs}, such as {', '.join(list(fields)[:3])}."
        yield Problem(code="WRONG_TYPE", field=path or "spec", reason=reason)
        return
    for key, value in values.items():
        here = f"{path}.{key}" if path else str(key)
        if key not in fields:
            yield _unknown(message.DESCRIPTOR, str(key), here)
        elif value is None:
            continue
        elif here == PROMPT_LIBRARY:
            yield from _put_library(message.prompt_library, value, base)
        elif here == "validation.resolution" and isinstance(value, list | tuple):
            yield from _put(message, fields[key], ", ".join(map(str, value)), base, here)
        elif fields[key].is_repeated:
            for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
                yield from _put(message, fields[key], item, base, f"{here}[{index}]")
        else:
            yield from _put(message, fields[key], value, base, here)


def _put_library(library: Any, value: Any, base: Path) -> Iterator[Problem]:
    if isinstance(value, str | os.PathLike):
        from tunerd.spec.parsing import read_prompts

        value = read_prompts(base / Path(value).expanduser())
    if isinstance(value, list | tuple):
        value = {str(prompt): prompt for prompt in value}
    if isinstance(value, Mapping) and all(isinstance(prompt, str) for prompt in value.values()):
        library.update({str(name): prompt for name, prompt in value.items()})
    else:
        reason = "`prompt_library` must map names to prompts, or be the path of a file of prompts."
        yield Problem(code="WRONG_TYPE", field=PROMPT_LIBRARY, reason=reason)


def _put(message: Any, field: FieldDescriptor, value: Any, base: Path, path: str) -> Iterator[Problem]:
    slot = getattr(message, field.name)
    if field.message_type:
        yield from fill(slot.add() if field.is_repeated else slot, value, base, path)
        return
    expected, convert = CONVERTERS.get(field.cpp_type, ("a whole number within range", _integer))
    try:
        if value is None or isinstance(value, Mapping | list | tuple):
            raise ValueError
        if field.is_repeated:
            slot.append(convert(str(value)))
        else:
            setattr(message, field.name, convert(str(value)))
    except (ValueError, KeyError, ArithmeticError):
        shown = {dict: "a mapping", list: "a list", type(None): "empty"}.get(type(value)) or repr(value)[:60]
        fix = "Put text that contains a colon or brackets in quotes." if convert is str and value else ""
        reason = f"`{field.name}` must be {expected}, but is {shown}."
        yield Problem(code="WRONG_TYPE", field=path, reason=reason, fix=fix)


def _integer(text: str) -> int:
    number = Decimal(text)
    if number.adjusted() > 20 or number != number.to_integral_value():
        raise ValueError
    return int(number)


CONVERTERS: dict[int, tuple[str, Any]] = {
    FieldDescriptor.CPPTYPE_STRING: ("text", str),
    FieldDescriptor.CPPTYPE_DOUBLE: ("a number", float),
    FieldDescriptor.CPPTYPE_BOOL: ("true or false", lambda text: BOOLEANS[text.strip().lower()]),
}


def _unknown(descriptor: Any, key: str, path: str) -> Problem:
    # A key at the wrong depth is as common as a misspelt one.
    known = {
        inner.name: f"{field.name}[0].{inner.name}" if field.is_repeated else f"{field.name}.{inner.name}"
        for field in reversed(descriptor.fields)
        if field.message_type and not field.message_type.GetOptions().map_entry
        for inner in field.message_type.fields
    } | {field.name: field.name for field in descriptor.fields}
    nearest = difflib.get_close_matches(key.lower().removeprefix("num_"), known, n=1)
    keys = ", ".join(descriptor.fields_by_name)
    fix = f"Did you mean {known[nearest[0]]}?" if nearest else f"The keys here are: {keys}."
    return Problem(code="UNKNOWN_KEY", field=path, reason="There is no such key.", fix=fix)
