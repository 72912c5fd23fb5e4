"""Reads an ai-toolkit job file into tables of dotted names, such as `train.lr`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.places import Places
from tunerd.importing.trees import is_list_of_tables, leaves
from tunerd.spec.parsing import read_file

TRAINERS = ("sd_trainer", "diffusion_trainer", "ui_trainer")
SECTIONS = ("model", "network", "train", "sample", "save")


@dataclass(frozen=True)
class Job:
    places: Places
    settings: dict[str, Any]  # Those of the training process, and those around it, such as `config.name`.
    datasets: list[dict[str, Any]]
    other_processes: list[str]

    def names_under(self, section: str) -> list[str]:
        return [name for name in self.settings if name.startswith(f"{section}.")]


def read_job(file: Path) -> Job:
    job = read_file(file)
    config = job.get("config") if isinstance(job, Mapping) else None
    if not isinstance(config, Mapping) or not is_list_of_tables(config.get("process")):
        raise RefusedError(f"{file} is not an ai-toolkit job: it must have `config`, with a list `process` under it.")
    if not config.get("name") and "[name]" in str(config["process"]):
        raise RefusedError(f"{file} uses [name], but the job has no name. Add `name` under `config`.")
    processes = _with_name(config["process"], str(config.get("name") or ""))
    if not (process := next((each for each in processes if each.get("type") in TRAINERS), None)):
        types = " and ".join(dict.fromkeys(str(each.get("type")) for each in processes)) or "empty"
        raise RefusedError(f"{file}: the process is {types}, and only {', '.join(TRAINERS)} can be imported.")
    if not is_list_of_tables(datasets := process.pop("datasets", None) or []):
        raise RefusedError(f"{file}: `datasets` must be a list, such as `datasets: [{{folder_path: photos}}]`.")
    for section in SECTIONS:
        if not isinstance(process.get(section) or {}, Mapping):
            raise RefusedError(f"{file}: `{section}` needs keys under it.")
    around = {**job, "config": {name: value for name, value in config.items() if name != "process"}}
    others = [f"config.process.{index}" for index, each in enumerate(processes) if each is not process]
    return Job(Places(file.absolute().parent), leaves(around) | leaves(process), list(map(_dataset, datasets)), others)


def _dataset(given: Mapping[str, Any]) -> dict[str, Any]:
    """Each folder in a list of control folders becomes a setting of its own, `control_path.0` and so on."""
    controls = {"control_path": given["control_path"]} if "control_path" in given else {}
    return leaves({name: each for name, each in given.items() if name not in controls}) | leaves(
        controls, into_lists=True
    )


def _with_name(value: Any, name: str) -> Any:
    """ai-toolkit replaces `[name]` everywhere with the job's name."""
    if isinstance(value, Mapping):
        return {key: _with_name(each, name) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_name(each, name) for each in value]
    return value.replace("[name]", name) if isinstance(value, str) else value
