"""The API's messages as text, for the client, the daemon and the model card alike."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict

from tunerd_proto.v1 import DatasetSpec, Problem, RunSpec, RunState

# Captions, prompts and names are untrusted, and these characters could control a terminal or a CI log.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
MAX_LISTED_STEPS = 8


def inert(text: str) -> str:
    """Escapes control characters other than line breaks and tabs."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return inert(text).replace("\n", "\\n")


def describe(problem: Problem, *, multiline: bool = False) -> str:
    """The field, the reason and the fix. With `multiline`, the fix and the stack trace get lines of their own."""
    names_field = not problem.field or problem.reason.lstrip("`").startswith((f"{problem.field} ", f"{problem.field}`"))
    cause = one_line(problem.reason if names_field else f"{problem.field}: {problem.reason}")
    if not multiline:
        return f"{cause} {one_line(problem.fix)}".strip()
    fix = f"  Fix: {one_line(problem.fix)}" if problem.fix else ""
    return "\n".join(filter(None, (cause, fix, inert(problem.stack.rstrip()))))


def state_name(state: RunState.ValueType) -> str:
    return RunState.Name(state).removeprefix("RUN_STATE_")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def labels_text(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={labels[key]}" for key in sorted(labels))


def steps_text(steps: Sequence[int]) -> str:
    """Shortens each long stretch of evenly spaced steps, as in `50 to 900 every 50, 925`."""
    parts, start = [], 0
    while start < len(steps):
        end = start + 1
        while end < len(steps) and steps[end] - steps[end - 1] == steps[start + 1] - steps[start]:
            end += 1
        if end - start > MAX_LISTED_STEPS:
            parts.append(f"{steps[start]} to {steps[end - 1]} every {steps[start + 1] - steps[start]}")
            start = end
        else:
            parts.append(str(steps[start]))
            start += 1
    return ", ".join(parts)


def to_yaml(spec: RunSpec) -> str:
    import yaml  # Here, so that commands without a spec start sooner.

    values = MessageToDict(spec, preserving_proto_field_name=True)
    for owner in (values, values.get("validation", {})):
        owner.update({"seed": int(owner["seed"])} if "seed" in owner else {})  # JSON has int64 as text.
    if library := spec.validation.prompt_library:  # A map has no order of its own.
        values["validation"]["prompt_library"] = dict(sorted(library.items()))
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120).rstrip()


def without_duplicate_keys(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json.loads`, which by itself keeps only the last value of a repeated key."""
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:80]!r} is given twice")
    return mapping


def dataset_name(dataset: DatasetSpec) -> str:
    return dataset.path or counted(dataset.generate, "generated class image")
