"""The spec that an import builds, with a note on how each of the other trainer's settings was handled."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunerd.errors import RefusedError
from tunerd.spec.fields import BOOLEANS
from tunerd.spec.loading import dotted_key, load_spec
from tunerd_proto.text import one_line, to_yaml
from tunerd_proto.v1 import Problem, RunSpec

LOST, UNSUPPORTED, TRANSLATED, NOT_NEEDED = "Lost", "Unsupported", "Translated", "Not needed here"
LORA_SCALE_NOTE = "the adapter starts at the scale in its own file, not at lora_alpha / lora_rank"
SECRET = re.compile(r"secret|token$|password|access_key|api_key|webhook|endpoint", re.IGNORECASE)
OFF = ("", "none", "false", "0", "0.0", "no", "no_change", "[]", "{}")


class Note(NamedTuple):
    """LOST is for what the spec cannot do without and still be the user's run. `key` is the spec key that makes up for
    it, if one does."""

    kind: str
    setting: str
    text: str
    key: str = ""

    def __str__(self) -> str:
        return one_line(f"{self.setting}: {self.text}")


@dataclass
class Translation:
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    def spec(self, overrides: Iterable[str] = ()) -> RunSpec:
        return load_spec(self.values, overrides)

    def as_yaml(self, overrides: Sequence[str] = ()) -> str:
        lines = [to_yaml(self.spec(overrides))]
        for kind in (LOST, UNSUPPORTED, TRANSLATED, NOT_NEEDED):
            if notes := [f"#   {note}" for note in self.notes_of(kind, overrides)]:
                lines += ["", f"# {kind}", *notes]
        return "\n".join(lines)

    def next_dataset(self, *, is_held_out: bool) -> tuple[list[dict[str, Any]], str]:
        """The list that a new dataset goes into, and the key that it will have, such as `datasets.0`."""
        owner = self.values.setdefault("validation", {}) if is_held_out else self.values
        datasets = owner.setdefault("datasets", [])
        return datasets, f"{'validation.' if is_held_out else ''}datasets.{len(datasets)}"

    def notes_of(self, kind: str, overrides: Sequence[str] = ()) -> list[Note]:
        """A lost setting that an override supplies is no longer needed."""
        keys = [dotted_key(each.partition("=")[0]) for each in overrides]
        translated = {note.setting for note in self.notes if note.kind == TRANSLATED}
        notes = (
            Note(NOT_NEEDED, note.setting, "--set replaces it")
            if note.kind == LOST and any(_supplies(key, dotted_key(note.key)) for key in keys)
            else note
            for note in dict.fromkeys(self.notes)
            if note.kind != NOT_NEEDED or note.setting not in translated  # One of several datasets may not need it.
        )
        return [note for note in notes if note.kind == kind]

    def losses(self, overrides: Sequence[str] = ()) -> list[Problem]:
        """What the import lost, and no override supplies."""
        spec, lost = self.spec(overrides), self.notes_of(LOST, overrides)
        if not any(each.path for each in spec.datasets) and not any(note.key.startswith("datasets") for note in lost):
            lost.append(Note(LOST, "datasets", "the settings name no images to train on", "datasets.0.path"))
        return [Problem(code="REQUIRED", reason=f"{note}.", fix=_fix(note.key, spec)) for note in lost]


def _supplies(key: str, lost: str) -> bool:
    """Whether setting `key` makes up for the `lost` one. Of a dataset's keys, only its path does."""
    return f"{lost}.".startswith(f"{key}.") or (key.startswith(f"{lost}.") and key.endswith(".path"))


def _fix(key: str, spec: RunSpec) -> str:
    example = f"datasets.{len(spec.datasets)}.path" if key == "datasets" else key
    return f"Import again with --set {example}=..., or edit the printed spec." if key else ""


class Settings:
    """One group of the other trainer's settings. `close` adds a note for each one that has none yet."""

    def __init__(
        self,
        translation: Translation,
        target: dict[str, Any],
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        labels: Mapping[str, str],
    ) -> None:
        """`target` gets the spec's keys. `labels` are the settings' names as the user wrote them."""
        self._translation, self._target = translation, target
        self._given, self._defaults, self._labels = given, defaults, labels
        self._noted: set[str] = set()

    def get(self, name: str) -> Any:
        return self._given[name] if self._given.get(name) is not None else self._defaults.get(name)

    def is_given(self, name: str) -> bool:
        return self._given.get(name) not in (None, "")

    def label(self, name: str) -> str:
        return self._labels.get(name, name)

    def text(self, name: str) -> str:
        return "" if (value := self.get(name)) is None else str(value).strip()

    def flag(self, name: str) -> bool:
        if (text := self.text(name).lower() or "false") not in BOOLEANS:
            raise RefusedError(f"{self._shown(name)}: the value must be true or false.")
        return BOOLEANS[text]

    def number(self, name: str) -> float:
        """Returns 0 if the setting is not set."""
        return self.number_in(name, self.text(name))

    def number_in(self, name: str, text: str) -> float:
        """`text` is a part of the setting's value."""
        try:
            number = float("0" if text.lower() in ("", "none") else text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise RefusedError(f"{self._shown(name)}: the value must be a number.")
        return int(number) if number.is_integer() else number

    def put(self, key: str, value: Any, *names: str, how: str = "") -> None:
        *owners, last = key.split(".")
        target = self._target
        for owner in owners:
            target = target.setdefault(owner, {})
        target[last] = value
        self.note(TRANSLATED, f"{key}{f', {how}' if how else ''}", *names, with_defaults=True)

    def copy(self, keys: Mapping[str, str], *, numbers: bool = False) -> None:
        """`keys` maps setting names to spec keys. Each setting that has a value is copied unchanged."""
        for name, key in keys.items():
            if self.text(name):
                self.put(key, self.number(name) if numbers else self.text(name), name)

    def choose(self, name: str, key: str, choices: Mapping[str, Any], instead: str) -> None:
        if (value := self.text(name).lower()) in choices:
            self.put(key, choices[value], name)
        elif value:
            self.note(UNSUPPORTED, instead, name)

    def share(self, shared: dict[str, Any], key: str, value: Any, *names: str) -> None:
        """For a setting that each dataset or prompt has, and a spec has once. `shared` keeps the first value by key."""
        if shared.setdefault(key, value) == value:
            self.note(TRANSLATED, key, *names)
        else:
            self.note(UNSUPPORTED, f"the run has one {key}, which is an earlier entry's", *names, with_defaults=True)

    def note(self, kind: str, text: str, *names: str, with_defaults: bool = False) -> None:
        for name in names:
            if name in self._given or (with_defaults and name in self._defaults):
                self._noted.add(name)
                self._translation.notes.append(Note(kind, self._shown(name), text))

    def fixed(self, values: Mapping[str, object]) -> None:
        """Notes the settings that tunerd has no key for, and always treats as if they had these `values`."""
        for name, value in values.items():
            if (
                self.number(name) == value
                if type(value) in (int, float)
                else self.text(name).lower() == str(value).lower()
            ):
                self.note(NOT_NEEDED, "tunerd does the same", name)
            elif self.text(name):
                self.note(UNSUPPORTED, f"tunerd acts as if this were {value}", name, with_defaults=True)

    def lose(self, name: str, text: str, key: str = "") -> None:
        """Makes the import fail, unless `--set` gives the spec's `key`. The setting itself need not be given."""
        self._noted.add(name)
        shown = self._shown(name) if self.text(name) else self.label(name)
        self._translation.notes.append(Note(LOST, shown, text, key))

    def close(self, not_needed: Mapping[str, Sequence[str]], unsupported: Mapping[str, Sequence[str]]) -> None:
        """Notes the remaining settings. Each table maps a reason to patterns of the setting names it applies to."""
        for name in (name for name in self._given if name not in self._noted):
            why_not_needed, why_unsupported = (
                next((why for why, patterns in table.items() if re.fullmatch("|".join(patterns), name)), "")
                for table in (not_needed, unsupported)
            )
            # Turning off what is on by default is a choice, which must be translated or reported.
            if why_not_needed or {self.text(name).lower(), str(self._defaults.get(name)).lower()} <= set(OFF):
                self.note(NOT_NEEDED, why_not_needed or "turned off", name)
            else:
                self.note(UNSUPPORTED, why_unsupported or "tunerd has no such setting", name)

    def _shown(self, name: str) -> str:
        value = "***" if SECRET.search(name) else self.text(name)[:60]
        shown = f"{self.label(name)} = {value or '(empty)'}"
        return shown if name in self._given else f"{shown} (by default)"


def parse_flags(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the flags (`--name value`, `--name=value` or `--name`), and the words that are not part of a flag."""
    flags, others, waiting = dict[str, str](), list[str](), ""
    for word in words:
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            flags[name], waiting = value if equals else "true", "" if equals else name
        elif waiting:
            flags[waiting], waiting = word, ""
        else:
            others.append(word)
    return flags, others
