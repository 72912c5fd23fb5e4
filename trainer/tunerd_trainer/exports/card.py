"""An export's model card: what it was made from, and how to load it."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

import yaml
from google.protobuf.json_format import MessageToDict

from tunerd_proto.v1.spec_pb2 import DatasetSpec, ExportSpec, RunSpec
from tunerd_trainer.choices import ADAPTERS
from tunerd_trainer.exports.adapters import COMFYUI_FILE, LORA_FILE
from tunerd_trainer.exports.usage import usage_code
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.run.journal import spec_at, timeline
from tunerd_trainer.storage.interface import printable

CARD = "README.md"
METHOD_NAMES = {
    "lora": "A LoRA for",
    "dora": "A DoRA for",
    "full": "A fine-tune of",
    "bitfit": "A BitFit fine-tune of",
    "controlnet": "A ControlNet for",
}


def model_card(
    context: RunContext, step: int, options: ExportSpec, files: Collection[str], *, is_public: bool = False
) -> str:
    """A public card names no folder or bucket. `files` are the export's."""
    spec, family = spec_at(context.recipe, step - 1), context.model.layout.family
    code = usage_code(context.model, spec)
    for own, public in _hide_places(spec).items() if is_public else ():
        code = code.replace(repr(own), repr(public))
    path, is_on_hub = spec.model.path, bool(spec.model.revision)
    task = "text-to-image" if family.takes_text else "unconditional-image-generation"
    front: dict[str, object] = {"library_name": "diffusers", "pipeline_tag": task}
    front |= {"base_model": "/".join(path.split("/")[:2])} if is_on_hub else {}
    front["tags"] = ["tunerd", family.name, spec.method]
    weights = f"the moving average of the weights at step {step}" if options.ema else f"the weights of step {step}"
    hashes = (
        f"| {_inline(name)} | `{digest}` |"
        for name, digest in sorted(context.recipe.model.files.items())
        if name.endswith(".safetensors")
    )
    sections = (
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {METHOD_NAMES[spec.method]} {_inline(PurePosixPath(path).name)}",
        f"Trained with tunerd. These are {weights}. The base model's licence applies to them.",
        "## Use",
        _which_file(context, options, files),
        "" if options.format == "kohya" else _fenced("python", code),
        f"## Base model\n\n{_inline(path)}" + (f" at commit `{spec.model.revision}`" if is_on_hub else ""),
        "\n".join(["| file | SHA-256 |", "|---|---|", *hashes]),
        "## Data\n\n" + "\n".join(_data(context, step, is_public)),
        f"## Spec\n\nAs it stood in step {step}.\n\n{_fenced('yaml', _yaml(spec))}",
    )
    return "\n\n".join(filter(None, sections)) + "\n"


def _which_file(context: RunContext, options: ExportSpec, files: Collection[str]) -> str:
    web_uis, method = context.model.layout.family.web_uis, context.spec.method
    if not web_uis or method not in ADAPTERS or options.format == "diffusers":
        return ""
    programs = web_uis.lora_programs if method == "lora" else "ComfyUI"
    if COMFYUI_FILE in files:
        return f"Put `{COMFYUI_FILE}` in the LoRA folder of {programs}. `{LORA_FILE}` is for diffusers alone:"
    return f"Put `{LORA_FILE}` in the LoRA folder of {programs}" + (
        "." if options.format == "kohya" else ", or use diffusers:"
    )


def _hide_places(spec: RunSpec) -> dict[str, str]:
    """Rewrites `spec`, and returns each local model's stand-in. It keeps the name, which says what model it is."""
    stand_ins = {}
    for owner, key in ((spec.model, "path"), (spec.model, "pipeline"), (spec.model, "vae"), (spec.lora, "init")):
        is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+(/.+\.safetensors)?", path := getattr(owner, key))
        if path and not is_on_hub:
            stand_ins[path] = f"/path/to/{PurePosixPath(path).name}"
            setattr(owner, key, stand_ins[path])
    _hide_datasets(spec.datasets, "dataset")
    _hide_datasets(spec.validation.datasets, "held-out")
    spec.export.ClearField("path")
    spec.ClearField("tracking")
    return stand_ins


def _hide_datasets(datasets: Iterable[DatasetSpec], name: str) -> None:
    for number, dataset in enumerate(datasets, 1):
        dataset.path = f"{name}-{number}"
        for key in ("image_folder", "conditioning"):
            setattr(dataset, key, f"{dataset.path}-{key}" if getattr(dataset, key) else "")


def _data(context: RunContext, step: int, is_public: bool) -> list[str]:
    lines = ["| revision | from step | images | datasets | SHA-256 of its manifest |", "|---|---|---|---|---|"]
    for change in timeline(context.recipe.journal):
        if change.HasField("revision") and change.step < max(step, 1):
            revision = change.revision
            paths = ", ".join(_inline(dataset.path) for dataset in revision.datasets)
            cells = (
                revision.number,
                change.step,
                f"{revision.images:,}",
                len(revision.datasets) if is_public else paths,
            )
            lines.append(f"| {' | '.join(map(str, cells))} | `{revision.manifest_sha256 or 'lost'}` |")
    return lines


def _yaml(spec: RunSpec) -> str:
    values = MessageToDict(spec, preserving_proto_field_name=True) | {"seed": spec.seed}  # JSON has it as text.
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120).rstrip()


def _inline(text: str) -> str:
    """A code span that nothing in the text can end, also within a table."""
    text = printable(text).replace("|", "\\|")
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def _fenced(language: str, text: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
