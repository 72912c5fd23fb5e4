"""Builds a `RunSpec` from a file, a mapping or a message, applies `--set` overrides, and makes its paths absolute."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunerd.errors import RefusedError
from tunerd.spec import MAX_SPEC_BYTES
from tunerd.spec.fields import PROMPT_LIBRARY, fill
from tunerd_proto.dataset_files import HUB_ID, URL, change_paths, model_paths
from tunerd_proto.v1 import DatasetSpec, RunSpec

SpecSource = RunSpec | Mapping[str, Any] | str | os.PathLike[str]
DatasetsSource = SpecSource | Sequence[DatasetSpec | Mapping[str, Any]]
# By the name of its importer: a pattern that marks another trainer's config. The first match counts.
FOREIGN_KEYS = {
    "simpletuner": r"\bdata_backend_config\b",
    "ai-toolkit": r'^job: |"job":',
    "onetrainer": r'"(training_method|base_model_name)":',
    "kohya": r'^(pretrained_model_name_or_path *=|\s*\[\[datasets\.subsets)|"(LoRA_type|train_data_dir)":',
}


def load_spec(source: SpecSource, overrides: Iterable[str] = ()) -> RunSpec:
    """`source` is a YAML or JSON file, or the same as a mapping or a message. Each override is `key.path=value`.

    Relative paths in a file start at the file's folder; all others start at the working directory.
    """
    spec, base = RunSpec(), Path.cwd()
    if isinstance(source, RunSpec):
        spec.CopyFrom(source)
    elif isinstance(source, Mapping):
        _fill(spec, source, base, "")
    else:
        base = Path(source).absolute().parent
        _fill_from_file(spec, Path(source), base)
    _anchor_paths(spec, base)
    for override in overrides:
        _set(spec, *_parse_override(override), f"--set {override}")
    _anchor_paths(spec, Path.cwd())
    if spec.ByteSize() > MAX_SPEC_BYTES:
        raise RefusedError("The spec is larger than 1 MiB. Put long lists of images or captions in a table.")
    return spec


def load_datasets(source: DatasetsSource) -> list[DatasetSpec]:
    """`source` is a list of datasets, or anything that `load_spec` takes; only its datasets are used."""
    if isinstance(source, str) or not isinstance(source, Sequence):
        return list(load_spec(source).datasets)
    specs = (RunSpec(datasets=[each]) if isinstance(each, DatasetSpec) else {"datasets": [each]} for each in source)
    return [load_spec(spec).datasets[0] for spec in specs]


def _fill(message: Any, values: Any, base: Path, summary: str, path: str = "") -> None:
    if problems := list(fill(message, values, base, path)):
        raise RefusedError(summary, problems)


def _fill_from_file(spec: RunSpec, file: Path, base: Path) -> None:
    from tunerd.spec.parsing import parse, read_text  # Here, so that commands without a spec need not import YAML.

    text = read_text(file)
    try:
        _fill(spec, parse(text, str(file)) or {}, base, f"{file} is not a valid spec.")
    except RefusedError:
        for trainer, key in FOREIGN_KEYS.items():
            if re.search(key, text, re.MULTILINE):
                command = shlex.join(["tunerd", "import", trainer, str(file)])
                raise RefusedError(f"{file} is a config for {trainer}. To get its spec, run: {command}") from None
        raise


def load_update(changes: Mapping[str, Any] | Iterable[str]) -> tuple[RunSpec, list[str]]:
    """The values of an update, and the keys that it sets. `changes` maps keys to values, or lists overrides."""
    spec, keys = RunSpec(), []
    pending = list(changes.items()) if isinstance(changes, Mapping) else list(map(_parse_override, changes))
    while pending:
        key, value = pending.pop(0)
        if isinstance(value, Mapping) and key != PROMPT_LIBRARY:  # Only the keys given under it change.
            pending[:0] = [(f"{key}.{name}", inner) for name, inner in value.items()]
        else:
            _set(spec, key, value, key, sparse=True)
            keys.append(dotted_key(key))
    return spec, keys


def dotted_key(key: str) -> str:
    """Writes `datasets[0].flip` as `datasets.0.flip`."""
    return ".".join(_key_parts(key))


def _parse_override(override: str) -> tuple[str, Any]:
    from tunerd.spec.parsing import parse

    key, equals, text = override.partition("=")
    if not equals or not _key_parts(key):
        raise RefusedError(f"--set {override} must be KEY=VALUE, such as --set optimizer.learning_rate=1e-4")
    is_yaml = text.startswith(("[", "{", '"', "'")) or text in ("", "null")
    return key, parse(text, f"--set {override}") if is_yaml else text


def _key_parts(key: str) -> list[str]:
    return [part for part in re.split(r"[.\[\]]", key.strip()) if part]


def _set(spec: RunSpec, key: str, value: Any, origin: str, *, sparse: bool = False) -> None:
    """With `sparse`, a list grows by as many empty items as an index needs; without, by one at most."""
    owner: Any = spec
    parts, path = _key_parts(key), ""
    while len(parts) > 1 and (field := owner.DESCRIPTOR.fields_by_name.get(parts[0])) and field.message_type:
        owner, path = getattr(owner, parts.pop(0)), f"{path}.{field.name}".lstrip(".")
        if path == PROMPT_LIBRARY:
            owner[".".join(parts)] = str(value or "")
            return
        if field.is_repeated:
            if len(parts) < 2 or not parts[0].isdecimal() or int(parts[0]) > (1000 if sparse else len(owner)):
                example = f"such as {path}[0].path"
                raise RefusedError(f"{origin} must name a list item and a key, {example}. Items so far: {len(owner)}.")
            index = int(parts.pop(0))
            while len(owner) <= index:
                owner.add()
            owner, path = owner[index], f"{path}[{index}]"
    name = ".".join(parts)
    if name in owner.DESCRIPTOR.fields_by_name:
        owner.ClearField(name)
    _fill(owner, {name: value}, Path.cwd(), f"{origin} cannot be applied.", path)


def _anchor_paths(spec: RunSpec, base: Path) -> None:
    """Makes local paths absolute, since the daemon has another working directory."""

    def anchored(path: str) -> str:
        return os.path.normpath(base / os.path.expanduser(path)) if path and not URL.match(path) else path  # noqa: PTH111

    for owner, name in model_paths(spec):
        if (path := getattr(owner, name)) and (not HUB_ID.fullmatch(path) or (base / path).exists()):
            setattr(owner, name, anchored(path))
    for dataset in (*spec.datasets, *spec.validation.datasets):
        change_paths(dataset, anchored)
    for edit in spec.validation.edits:
        edit.references[:] = map(anchored, list(edit.references))
