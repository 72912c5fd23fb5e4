"""Checks a run's labels, and keeps a copy of them in its folder for when the database is lost."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from tunerd_trainer.problems import refusal
from tunerd_trainer.run.folder import RunFolder

KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,62}")
MAX_LABELS, MAX_VALUE = 64, 256


def require_valid_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > MAX_LABELS:
        raise refusal("BAD_LABEL", f"There are {len(labels):,} labels.", f"Give at most {MAX_LABELS}.", field="labels")
    for key, value in labels.items():
        if not KEY.fullmatch(key):
            fix = (
                "Use up to 63 letters, digits, dots, dashes, slashes and underscores, starting with a letter or digit."
            )
            raise refusal("BAD_LABEL", f"{key[:80]!r} cannot be a label's key.", fix, field="labels")
        if len(value) > MAX_VALUE:
            reason = f"The label {key} has {len(value):,} characters."
            raise refusal("BAD_LABEL", reason, f"Shorten it to {MAX_VALUE}.", field="labels")


def write_labels(folder: RunFolder, labels: Mapping[str, str]) -> None:
    if labels:
        folder.labels.write_text(json.dumps(dict(labels)))


def read_labels(folder: RunFolder) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(folder.labels.read_bytes()))
    return {}
