"""The settings in which several runs differ."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict

from tunerd_proto.v1 import Run

UNSET = "-"


def differing_settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each key of the specs in force that differs, with each run's value. Defaults count as values."""
    settings = [dict(_flattened(MessageToDict(run.spec, preserving_proto_field_name=True))) for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each)
    found = {key: values for key in keys if len(set(values := [each.get(key, UNSET) for each in settings])) > 1}
    others = {
        "began at": [f"{run.origin.run_id}@{run.origin.step}" if run.origin.run_id else UNSET for run in runs],
        "changes": ["; ".join(f"{each.summary} at {each.step}" for each in run.changes) or UNSET for run in runs],
    }
    if all(run.revisions for run in runs) and not any(key.startswith("datasets") for key in found):
        scans = [run.revisions[-1] for run in runs]  # One folder may have had other files in it.
        others["data"] = [f"{each.images:,} images ({each.manifest_sha256[:6]})" for each in scans]
    return found | {key: values for key, values in others.items() if len(set(values)) > 1}


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
        for index, inner in enumerate(value):
            yield from _flattened(inner, f"{key}[{index}]")
    elif isinstance(value, float):
        yield key, f"{value:.12g}"
    else:
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
