"""kohya's settings as the user gave them, which may come from several files and a command line."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.translation import NOT_NEEDED, Note, Settings, Translation
from tunerd.importing.trees import leaves

# Each of these is a list of `name=value` words.
ARGUMENT_LISTS = ("network_args", "optimizer_args", "lr_scheduler_args")
# Other spellings that kohya accepts, and the flags that a dataset config has under another name.
SPELLINGS = {
    "caption_extention": "caption_extension",
    "train_batch_size": "batch_size",
    "dataset_repeats": "num_repeats",
    "network_args.use_rslora": "network_args.rs_lora",
    "network_args.weight_decompose": "network_args.dora_wd",
}


@dataclass
class Given:
    """`labels` say where each value was written. `replaced` has the labels of values that a later one overrode."""

    values: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, table: Mapping[str, Any], prefix: str) -> "Given":
        given = cls()
        for name, value in leaves(table).items():
            given.add(name, f"{prefix}{name}", value)
        return given

    def add(self, name: str, label: str, value: Any) -> None:
        if name in ARGUMENT_LISTS and value:
            self.replaced += self.take([each for each in self.values if each.startswith(f"{name}.")]).labels.values()
            for word in value if isinstance(value, list) else re.findall(r'[^\s"]+', str(value)):
                key, equals, text = (part.strip() for part in str(word).partition("="))
                if not equals:
                    raise RefusedError(f"{label} has {key[:60]!r}, but each of its items must be NAME=VALUE.")
                self.add(f"{name}.{key}", f"{label}.{key}", text)
            return
        if (name := SPELLINGS.get(name, name)) in self.values:
            self.replaced.append(self.labels[name])
        self.values[name], self.labels[name] = value, label

    def take(self, names: Collection[str]) -> "Given":
        """Removes these settings, and returns them."""
        taken = [name for name in self.values if name in names]
        return Given({name: self.values.pop(name) for name in taken}, {name: self.labels.pop(name) for name in taken})

    def __or__(self, other: "Given") -> "Given":
        return Given(self.values | other.values, self.labels | other.labels)

    def settings(self, translation: Translation, target: dict[str, Any], defaults: Mapping[str, Any]) -> Settings:
        translation.notes += (Note(NOT_NEEDED, label, "a later value replaces it") for label in self.replaced)
        return Settings(translation, target, self.values, defaults, self.labels)
