"""Reads SimpleTuner's config.json, config.toml or env file into one table of its flags."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.env_file import read_env
from tunerd.importing.places import Places
from tunerd.importing.translation import NOT_NEEDED, UNSUPPORTED, Note, parse_flags
from tunerd.importing.trees import leaves, parse_toml
from tunerd.spec.parsing import parse, read_text

# The variables whose flag is not simply their name in lower case.
VARIABLES = {
    "MODEL_NAME": "pretrained_model_name_or_path",
    "DATALOADER_CONFIG": "data_backend_config",
    "MAX_NUM_STEPS": "max_train_steps",
    "NUM_EPOCHS": "num_train_epochs",
    "LR_SCHEDULE": "lr_scheduler",
    "MIN_SNR_GAMMA": "snr_gamma",
    "MINIMUM_RESOLUTION": "minimum_image_size",
    "CHECKPOINTING_LIMIT": "checkpoints_total_limit",
    "RESUME_CHECKPOINT": "resume_from_checkpoint",
    "TRAINING_SEED": "seed",
    "TRAINING_NUM_PROCESSES": "num_processes",
    "TRAINING_NUM_MACHINES": "num_machines",
    "TRAINING_DYNAMO_BACKEND": "dynamo_backend",
    "USE_GRADIENT_CHECKPOINTING": "gradient_checkpointing",
    "HUB_MODEL_NAME": "hub_model_id",
    "PUSH_CHECKPOINTS": "push_checkpoints_to_hub",
    "STABLE_DIFFUSION_3": "sd3",
    "STABLE_DIFFUSION_LEGACY": "legacy",
}
EXAMPLES = "config/examples/"
LAUNCHER = ("TRAINING_NUM_PROCESSES", "TRAINING_NUM_MACHINES", "TRAINING_DYNAMO_BACKEND", "ACCELERATE_EXTRA_ARGS")
# Flags that other SimpleTuner versions spell differently.
SPELLINGS = {
    "train_batch": "train_batch_size",
    "adam_bfloat16": "pure_bf16",
    "checkpoint_step_interval": "checkpointing_steps",
    "validation_step_interval": "validation_steps",
    "flux_schedule_shift": "flow_schedule_shift",
    "flux_schedule_auto_shift": "flow_schedule_auto_shift",
    "flux_use_uniform_schedule": "flow_use_uniform_schedule",
    "flow_matching_sigmoid_scale": "flow_sigmoid_scale",
}


@dataclass
class Config:
    folder: Path
    is_env_file: bool = False
    written: list[str] = field(default_factory=list)  # The flags' names, as this version spells them.
    flags: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    def add(self, name: str, label: str, value: Any) -> None:
        self.written.append(name)
        value = "***" if name == "publishing_config" and value else value  # It holds credentials.
        if (name := SPELLINGS.get(name, name)) in self.flags:
            self.notes.append(Note(NOT_NEEDED, self.labels[name], f"a later {label} replaces it"))
        self.flags[name], self.labels[name] = value, label

    def locate(self, path: str, *, may_be_on_hub: bool = False) -> str:
        """A path that does not exist is kept, since it may be on the daemon's machine."""
        given = Path(path).expanduser()
        found = next(filter(Path.exists, Places(self.folder).candidates(str(given))), None)
        return str(found or (path if may_be_on_hub and re.match(r"\w[\w.-]*/", path) else self.folder / given))

    def find_config(self, path: str) -> Path:
        """Finds another file of settings. `config/examples` also means the folder that holds the examples."""
        places = [Path(self.locate(path))]
        if path.startswith(EXAMPLES):
            places.append(self.folder.parent / path.removeprefix(EXAMPLES))
        return next(filter(Path.exists, places), self.folder / Path(path).name)


def read_config(path: Path, text: str, parsed: Any) -> Config:
    config = Config(path.absolute().parent, is_env_file=parsed is None)
    if parsed is None:
        _add_env(config, path, text)
        return config
    if not isinstance(parsed, Mapping):
        raise RefusedError(f"{path} is not a SimpleTuner config: it must contain a table of settings.")
    for file in (folder / "config.env" for folder in (config.folder.parent, config.folder)):
        if file.is_file():
            _add_env(config, file, read_text(file), launcher_only=True)
    for label, value in leaves(parsed).items():
        config.add(label.lstrip("-").replace("-", "_"), label, value)
    return config


def parse_file(path: Path, text: str) -> Any:
    """Parses JSON or TOML. Returns None for an env file."""
    if path.suffix.lower() == ".toml":
        return parse_toml(text, path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[{", "[\n"))
    return (parse(text, str(path)) or {}) if is_json else None


def _add_env(config: Config, path: Path, text: str, *, launcher_only: bool = False) -> None:
    env = read_env(text)
    for name in [name for name in env.variables if launcher_only and name not in LAUNCHER]:
        config.notes.append(Note(NOT_NEEDED, name, f"SimpleTuner takes only the launcher's settings from {path.name}"))
        del env.variables[name]
    config.notes += (Note(UNSUPPORTED, f"{path.name}, line {line}", why) for line, why in env.unread)
    extras = {name: value for name, value in env.variables.items() if name.endswith("_EXTRA_ARGS")}
    for name, value in env.variables.items():
        if name.endswith(("_DIR", "_PATH", "_ROOT")) and name in env.used and name not in VARIABLES:
            config.notes.append(Note(NOT_NEEDED, name, "other variables are made from it"))
        elif name not in extras:
            config.add(VARIABLES.get(name, name.lower()), name, value)
    for name, value in extras.items():
        try:
            flags, others = parse_flags(shlex.split(value))
        except ValueError:
            flags, others = {}, [value]
        for flag, given in flags.items():
            config.add(flag.replace("-", "_"), f"--{flag}", given)
        if others or not flags:
            why = f"{len(others)} of its words are not flags" if others else "the variable is empty"
            config.notes.append(Note(UNSUPPORTED if others else NOT_NEEDED, name, why))
