"""An export's model card: what it was made from, and how to load it."""

import yaml
from google.protobuf.json_format import MessageToDict

from tunerd_proto.v1.spec_pb2 import ExportSpec, RunSpec
from tunerd_trainer.exports.usage import usage_code
from tunerd_trainer.files import sha256_of
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.run.journal import spec_at, timeline

METHOD_NAMES = {
    "lora": "A LoRA for",
    "dora": "A DoRA for",
    "full": "A fine-tune of",
    "bitfit": "A BitFit fine-tune of",
    "controlnet": "A ControlNet for",
}
KOHYA_USE = "The file has kohya's keys. Put it in the LoRA folder of ComfyUI or AUTOMATIC1111."


def model_card(context: RunContext, step: int, options: ExportSpec) -> str:
    spec, family = spec_at(context.recipe, step - 1), context.model.layout.family
    path, is_on_hub = spec.model.path, bool(spec.model.revision)
    task = "text-to-image" if family.takes_text else "unconditional-image-generation"
    front: dict[str, object] = {"library_name": "diffusers", "pipeline_tag": task}
    front |= {"base_model": "/".join(path.split("/")[:2])} if is_on_hub else {}
    front["tags"] = ["tunerd", family.name, spec.method]
    weights = f"the moving average of the weights at step {step}" if options.ema else f"the weights of step {step}"
    hashes = (
        f"| `{name}` | `{digest}` |"
        for name, digest in sorted(context.recipe.model.files.items())
        if name.endswith(".safetensors")
    )
    sections = (
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {METHOD_NAMES[spec.method]} {path.rstrip('/').rpartition('/')[2]}",
        f"Trained with tunerd. These are {weights}. The base model's licence applies to them.",
        f"## Use\n\n{KOHYA_USE}"
        if options.format == "kohya"
        else f"## Use\n\n```python\n{usage_code(context.model, spec)}\n```",
        f"## Base model\n\n`{path}`" + f" at commit `{spec.model.revision}`" * is_on_hub,
        "\n".join(["| file | SHA-256 |", "|---|---|", *hashes]),
        "## Data\n\n" + "\n".join(_data(context, step)),
        f"## Spec\n\nAs it stood in step {step}.\n\n```yaml\n{_yaml(spec)}```",
    )
    return "\n\n".join(sections) + "\n"


def _data(context: RunContext, step: int) -> list[str]:
    lines = ["| revision | from step | images | datasets | SHA-256 of its manifest |", "|---|---|---|---|---|"]
    for change in timeline(context.recipe.journal):
        if change.HasField("revision") and change.step < max(step, 1):
            revision, manifest = change.revision, context.folder.manifest(change.revision.scan)
            paths = ", ".join(f"`{dataset.path}`" for dataset in revision.datasets)
            digest = f"`{sha256_of(manifest)}`" if manifest.exists() else "lost"
            lines.append(f"| {revision.number} | {change.step} | {revision.images:,} | {paths} | {digest} |")
    return lines


def _yaml(spec: RunSpec) -> str:
    values = MessageToDict(spec, preserving_proto_field_name=True) | {"seed": spec.seed}  # JSON has it as text.
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
