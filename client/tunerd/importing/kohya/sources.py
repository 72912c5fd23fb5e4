"""Collects kohya's settings from its config files and its command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.importing.kohya import gui
from tunerd.importing.kohya.command import SCRIPT, add_flags, command_in, split
from tunerd.importing.kohya.given import Given
from tunerd.importing.places import Places
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Translation
from tunerd.importing.trees import parse_toml
from tunerd.spec.parsing import parse, read_text

CONFIG_SUFFIXES = (".toml", ".json")


@dataclass
class Project:
    places: Places
    script: str = ""
    flags: Given = field(default_factory=Given)
    dataset_config: Mapping[str, Any] | None = None
    prompts: str = ""  # The GUI keeps the text of the sample prompts, in place of a file's name.


def read_project(words: Sequence[str], translation: Translation) -> Project:
    """As in kohya, the command line overrides the config file."""
    project = Project(Places(Path.cwd()))
    if len(words) == 1 and " --" in words[0]:
        words = command_in(words[0], Path("the argument"))
    files, words = _leading_files(words)
    for file in files:
        if file.suffix.lower() in CONFIG_SUFFIXES:
            _add_file(project, file, translation)
        else:
            project.places, words = Places(file.absolute().parent), [*command_in(read_text(file), file), *words]
    launcher: Sequence[str] = ()
    if scripts := [(index, match[1]) for index, word in enumerate(words) if (match := SCRIPT.fullmatch(word))]:
        index, project.script = scripts[0]
        launcher, words = words[:index], words[index + 1 :]
    _add_launcher(project.flags, launcher, translation)
    add_flags(command := Given(), words)
    named = command.take(["config_file"])
    if name := named.values.get("config_file"):
        named.values["config_file"] = name if name.lower().endswith(".toml") else f"{name}.toml"
        settings = named.settings(translation, {}, {})
        if not (file_ := project.places.find(settings, "config_file")):
            raise RefusedError(f"--config_file names {name}, but there is no such file.")
        _add_file(project, file_, translation)
        settings.note(TRANSLATED, "each of its settings is listed", "config_file")
    add_flags(project.flags, words)
    project.flags.take(["config_file"])
    return project


def read_config(path: Path) -> Any:
    text = read_text(path)
    return parse(text, str(path)) if path.suffix.lower() == ".json" else parse_toml(text, path)


def _leading_files(words: Sequence[str]) -> tuple[list[Path], Sequence[str]]:
    """Splits the words into the files that they start with, and the command or flags after those."""

    def is_file(word: str) -> bool:
        is_program = Path(word).stem.startswith(("accelerate", "python")) and not word.endswith(CONFIG_SUFFIXES)
        return not (word.startswith("--") or SCRIPT.fullmatch(word) or is_program)

    files = list(takewhile(is_file, words))
    return list(map(Path, files)), words[len(files) :]


def _add_file(project: Project, path: Path, translation: Translation) -> None:
    if not isinstance(config := read_config(path), Mapping) or not config:
        raise RefusedError(f"{path} has no table of settings, so it is not one of kohya's configs.")
    if "datasets" in config:
        project.dataset_config = config
        project.places = project.places if project.flags.values else Places(path.absolute().parent)
        return
    project.places = Places(path.absolute().parent)
    if path.suffix.lower() == ".json":
        project.script, project.prompts = gui.script_of(config), str(config.get("sample_prompts") or "")
        gui.add_settings(project.flags, config, translation)
        add_flags(project.flags, split(str(config.get("additional_parameters") or "")))
        return
    for name, value in config.items():  # kohya ignores the names of the sections.
        for key, each in value.items() if isinstance(value, Mapping) and value else [(name, value)]:
            project.flags.add(key, key if each is value else f"{name}.{key}", each)


def _add_launcher(flags: Given, words: Sequence[str], translation: Translation) -> None:
    """Takes the flags of `accelerate launch`."""
    add_flags(launcher := Given(), list(dropwhile(lambda word: not word.startswith("--"), words)))
    settings = launcher.take(["config_file"]).settings(translation, {}, {})
    kind = NOT_NEEDED if "num_processes" in launcher.values else UNSUPPORTED
    settings.note(kind, "accelerate's own config is not read; for several GPUs, give --num_processes", "config_file")
    for name, value in launcher.values.items():
        flags.add(name, launcher.labels[name], value)
