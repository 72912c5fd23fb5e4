"""The program on a model card, which loads the export with stock libraries and generates one image."""

import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import diffusers

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.buckets import sizes_for
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.hardware.placement import PRECISIONS
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods.method import CardText
from tunerd_trainer.models.scheduler import sampling_schedule
from tunerd_trainer.models.single_file import stock_diffusers_reads

IMPORTED = ("diffusers", "f_lite", "huggingface_hub", "peft", "torch", "transformers")


def usage_code(model: BaseModel, spec: RunSpec, method: CardText) -> str:
    """The program uses the settings of the run's first validation image."""
    family = model.layout.family
    name = method.pipeline or family.usage.pipeline or family.pipeline
    dtype = PRECISIONS["fp32" if family.usage.needs_fp32 else spec.precision][0]
    offloading = "sequential" if spec.model.offload or spec.model.quantization != "none" else "model"
    lines = [
        'folder = "."  # Or its Hub id.',
        f"dtype = {dtype}  # Without this, each component keeps the dtype of its files.",
        *_loading(model, spec, f"{family.usage.library}.{name}", method.parts),
        *method.loading,
        *_scheduler(model.layout, spec),
        "if torch.cuda.is_available():",
        f'    pipeline.enable_{offloading}_cpu_offload()  # Faster, if it all fits: pipeline.to("cuda")',
        "result = pipeline(",
        *(f"    {key}={value}," for key, value in _call(model.layout, spec, name, method.arguments).items()),
        ")",
        'result.images[0].save("image.png")',
    ]
    used = {each for each in IMPORTED for line in lines if re.search(rf"(^|[ (]){each}\.\w", line)}
    libraries = {"torch", family.usage.library, *used}
    return "\n".join([*(f"import {library}" for library in sorted(libraries)), "", *lines])


def _loading(model: BaseModel, spec: RunSpec, pipeline: str, method_parts: Mapping[str, str]) -> Iterator[str]:
    if spec.method in PIPELINE_METHODS:
        yield f"pipeline = {pipeline}.from_pretrained(folder, dtype=dtype)"
        return
    parts = dict(method_parts) | dict(_separate_parts(model, spec))
    yield from (f"{name} = {loader}" for name, loader in parts.items())
    given = "".join(f", {name}={name}" for name in parts)
    yield f"pipeline = {pipeline}.{_base_loader(model.layout, spec)}{given}, dtype=dtype)"


def _base_loader(layout: Layout, spec: RunSpec) -> str:
    """The call that loads the base model, without its closing parenthesis so that arguments can be added."""
    model = spec.model
    revision = f", revision={model.revision!r}" if model.revision else ""
    if model.path.endswith(".safetensors"):
        return f"from_single_file({_file(model.path, revision)}, config={model.pipeline!r}"
    own_parts = (part for part in layout.family.parts if part != "vae" or not model.vae)
    return f"from_pretrained({model.path!r}{revision}{_variant(layout, *own_parts)}"


def _separate_parts(model: BaseModel, spec: RunSpec) -> Iterator[tuple[str, str]]:
    """The parts that do not come with the base model's folder or file, and the call that loads each."""
    layout, base, vae = model.layout, spec.model.pipeline or spec.model.path, spec.model.vae
    for part in ("vae", *layout.family.text_encoders):
        remark = ""
        if part == "vae" and vae.endswith(".safetensors"):
            call = f'from_single_file({_file(vae)}, config={base!r}, subfolder="vae"'
        elif part == "vae" and vae:
            folder = model.path("vae/config.json").parent
            subfolder = ', subfolder="vae"' if folder.name == "vae" and folder != Path(vae).absolute() else ""
            call = f"from_pretrained({vae!r}{subfolder}{_variant(layout, part)}"
        elif spec.model.path.endswith(".safetensors") and not model.is_in_single_file(part):
            call = f"from_pretrained({base!r}, subfolder={part!r}{_variant(layout, part)}"
        elif model.is_in_single_file(part) and not stock_diffusers_reads(model.stored_keys(part)):
            call, remark = f"from_pretrained({base!r}, subfolder={part!r}", "  # diffusers can't read the file's copy."
        else:
            continue
        yield part, f"{'.'.join(layout.index[part])}.{call}, dtype=dtype){remark}"


def _file(path: str, revision: str = "") -> str:
    """Code that gives the file's local path. `from_single_file` would apply the revision to the configs' repo too."""
    if Path(path).is_absolute() or Path(path).exists():
        return repr(path)
    owner, name, file = path.split("/", 2)
    return f"huggingface_hub.hf_hub_download({f'{owner}/{name}'!r}, {file!r}{revision})"


def _variant(layout: Layout, *parts: str) -> str:
    variant = next(filter(None, map(layout.variant_of, parts)), None)
    return f", variant={variant!r}" if variant else ""


def _scheduler(layout: Layout, spec: RunSpec) -> Iterator[str]:
    """Code that replaces the scheduler, if the objective needs it. An exported pipeline already has the right one."""
    own = {"prediction_type": "epsilon"} | dict(layout.scheduler)
    schedule = sampling_schedule(own, spec.objective)
    changes = [f"{key}={value!r}" for key, value in schedule.items() if own.get(key) != value and key[0] != "_"]
    if changes and spec.method not in PIPELINE_METHODS:
        arguments = ", ".join(["pipeline.scheduler.config", *changes])
        scheduler = layout.family.usage.scheduler or schedule["_class_name"]
        yield f"pipeline.scheduler = diffusers.{scheduler}.from_config({arguments})"


def _call(layout: Layout, spec: RunSpec, pipeline: str, more: Mapping[str, str]) -> dict[str, str]:
    """The pipeline call's arguments, as code. A stock pipeline gets only those that it accepts."""
    validation, size = spec.validation, sizes_for(spec.validation.resolution, layout.canvas)[0]
    values = {
        "prompt": next(iter(prompts_in(validation)), spec.datasets[0].caption or spec.datasets[0].trigger or "a photo"),
        "negative_prompt": validation.negative_prompt if layout.family.takes_negative_prompt else "",
        "width": size.width,
        "height": size.height,
        "num_inference_steps": validation.inference_steps,
        "guidance_scale": validation.guidance,
        "guidance_rescale": validation.guidance_rescale,
        "max_sequence_length": spec.model.max_text_tokens if layout.family.long_tokenizer else 0,
    }
    arguments = {key: repr(value) for key, value in values.items() if value or key == "prompt"}
    arguments |= dict.fromkeys(layout.family.usage.switched_off, "False") | dict(more)
    seed = validation.seed if validation.HasField("seed") else spec.seed
    arguments["generator"] = f"torch.Generator().manual_seed({seed})"
    stock = getattr(diffusers, pipeline, None)
    taken = inspect.signature(stock.__call__).parameters if stock else arguments
    return {key: value for key, value in arguments.items() if key in taken}
