"""An export's model card: what it was made from, and how to load it."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

import yaml

from tunerd_proto.dataset_files import HUB_ID, change_paths, model_paths, paths_of, reference_count
from tunerd_proto.internal import Recipe
from tunerd_proto.text import dataset_name, to_yaml
from tunerd_proto.v1 import DatasetSpec, ExportSpec, RunSpec
from tunerd_trainer.core.journal import spec_at, timeline
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods import method_of
from tunerd_trainer.run.exports.usage import usage_code
from tunerd_trainer.storage.interface import printable

CARD = "README.md"


def model_card(
    recipe: Recipe, step: int, options: ExportSpec, files: Collection[str], *, is_public: bool = False
) -> str:
    """A public card names no folder or bucket. `files` are the names of the export's files."""
    spec, model = spec_at(recipe, step - 1), BaseModel(recipe)
    family = model.layout.family
    method_text = method_of(spec).card_text(model.layout, options, files)
    code = usage_code(model, spec, method_text)
    for local, public in _hide_paths(spec).items() if is_public else ():
        code = code.replace(repr(local), repr(public))
    path, is_on_hub = spec.model.path, bool(spec.model.revision)
    task = "text-to-image" if family.takes_text else "unconditional-image-generation"
    task = "image-to-image" if any(map(reference_count, spec.datasets)) else task
    if family.video:
        task = "image-to-video" if family.starts_from_image else "text-to-video"
    front: dict[str, object] = {"library_name": "diffusers", "pipeline_tag": task}
    front |= {"base_model": "/".join(path.split("/")[:2])} if is_on_hub else {}
    front["tags"] = ["tunerd", family.name, spec.method]
    weights = f"the EMA weights of step {step}" if options.ema else f"the weights of step {step}"
    weight_files = sorted(name for name in recipe.model.files if name.endswith(".safetensors"))
    hashes = (f"| {_inline(name)} | `{recipe.model.files[name]}` |" for name in weight_files)
    sections = (
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {method_text.title} {_inline(PurePosixPath(path).name)}",
        f"Trained with tunerd. These are {weights}. The base model's licence applies to them.",
        "## Use",
        _clip_skip(spec, family),
        method_text.advice,
        "" if options.format == "kohya" else _fenced("python", code),
        f"## Base model\n\n{_inline(path)}" + (f" at commit `{spec.model.revision}`" if is_on_hub else ""),
        "\n".join(["| file | SHA-256 |", "|---|---|", *hashes]),
        "## Data\n\n" + "\n".join(_data(recipe, step, is_public)),
        f"## Spec\n\nThe settings at step {step}.\n\n{_fenced('yaml', to_yaml(spec))}",
    )
    return "\n\n".join(filter(None, sections)) + "\n"


def _clip_skip(spec: RunSpec, family: FamilyFacts) -> str:
    if not (skip := spec.model.clip_skip) or family.default_clip_skip in (None, skip):
        return ""
    return f"It was trained with a CLIP skip of {skip}, where diffusers' default is {family.default_clip_skip}."


def _hide_paths(spec: RunSpec) -> dict[str, str]:
    """Removes private paths from `spec`. Returns a placeholder for each local model, which keeps its base name."""
    placeholders = {}
    for owner, key in model_paths(spec):
        if (path := getattr(owner, key)) and not HUB_ID.fullmatch(path):
            placeholders[path] = f"/path/to/{PurePosixPath(path).name}"
            setattr(owner, key, placeholders[path])
    _hide_datasets(spec.datasets, "dataset")
    _hide_datasets(spec.validation.datasets, "held-out")
    for edit in spec.validation.edits:
        edit.references[:] = [f"reference-{number + 1}" for number in range(len(edit.references))]
    spec.export.ClearField("path")
    spec.ClearField("tracking")
    return placeholders


def _hide_datasets(datasets: Iterable[DatasetSpec], name: str) -> None:
    for number, dataset in enumerate(datasets, 1):
        names = {
            path: f"{name}-{number}-{key}".removesuffix("-path") for key, path in reversed(paths_of(dataset).items())
        }
        change_paths(dataset, names.__getitem__)


def _data(recipe: Recipe, step: int, is_public: bool) -> list[str]:
    lines = ["| revision | from step | images | datasets | SHA-256 of its manifest |", "|---|---|---|---|---|"]
    for change in timeline(recipe.journal):
        if change.HasField("revision") and change.step < max(step, 1):
            revision = change.revision
            paths = ", ".join(_inline(dataset_name(dataset)) for dataset in revision.datasets)
            datasets = len(revision.datasets) if is_public else paths
            cells = (revision.number, change.step, f"{revision.images:,}", datasets)
            lines.append(f"| {' | '.join(map(str, cells))} | `{revision.manifest_sha256 or 'lost'}` |")
    return lines


def _inline(text: str) -> str:
    """A Markdown code span that no character of `text` can break, even inside a table."""
    text = printable(text).replace("|", "\\|")
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def _fenced(language: str, text: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _ticks(text: str, minimum: int) -> str:
    return "`" * max(minimum, 1 + max(map(len, re.findall("`+", text)), default=0))
