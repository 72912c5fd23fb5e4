"""The program on a model card, which loads the export with stock libraries and generates one image."""

import inspect
import re
from collections.abc import Iterator, Mapping

import diffusers

from tunerd_proto.dataset_files import reference_count
from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.buckets import buckets_for, sizes_for
from tunerd_trainer.core.choices import PIPELINE_METHODS
from tunerd_trainer.core.clips import leading_dataset
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.hardware.placement import PRECISIONS
from tunerd_trainer.models.family import Family
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods.method import CardText
from tunerd_trainer.models.scheduler import sampling_schedule
from tunerd_trainer.run.exports.usage_loading import loading_code

IMPORTED = ("PIL.ImageOps", "diffusers", "f_lite", "huggingface_hub", "peft", "re", "safetensors.torch", "transformers")


def usage_code(model: BaseModel, spec: RunSpec, method: CardText) -> str:
    """The program uses the settings of the run's first validation image."""
    family = model.layout.family
    name = method.pipeline or family.usage.pipeline or family.pipeline
    dtype = PRECISIONS["fp32" if family.usage.needs_fp32 else spec.precision][0]
    offloading = "sequential" if spec.model.offload or spec.model.quantization != "none" else "model"
    lines = [
        'folder = "."  # Or its Hub id.',
        f"dtype = {dtype}  # Without this, each component keeps the dtype of its files.",
        *loading_code(model, spec, f"{family.usage.library}.{name}", method.parts),
        *method.loading,
        *_scheduler(model.layout, spec),
        *model.family.card_setup(),
        "if torch.cuda.is_available():",
        f'    pipeline.enable_{offloading}_cpu_offload()  # Faster, if it all fits: pipeline.to("cuda")',
        *(["# Supply the images to start from, under the names below."] if _reference_count(spec, family) else []),
        "result = pipeline(",
        *(f"    {key}={value}," for key, value in _call(model.family, spec, name, method.arguments).items()),
        ")",
        _saving(spec),
    ]
    used = {each for each in IMPORTED for line in lines if re.search(rf"(^|[ (=]){each}\.\w", line)}
    libraries = {"torch", family.usage.library, *used}
    if spec.validation.frames > 1:  # Its absence should show before the clip is generated.
        libraries.add("imageio_ffmpeg  # To save the clip: pip install imageio imageio-ffmpeg")
    return "\n".join([*(f"import {library}" for library in sorted(libraries)), "", *lines])


def _scheduler(layout: Layout, spec: RunSpec) -> Iterator[str]:
    """Code that replaces the scheduler, if the objective needs it. An exported pipeline already has the right one."""
    own = {"prediction_type": "epsilon"} | dict(layout.scheduler)
    schedule = sampling_schedule(own, spec.objective)
    changes = [f"{key}={value!r}" for key, value in schedule.items() if own.get(key) != value and key[0] != "_"]
    if changes and spec.method not in PIPELINE_METHODS:
        arguments = ", ".join(["pipeline.scheduler.config", *changes])
        scheduler = layout.family.usage.scheduler or schedule["_class_name"]
        yield f"pipeline.scheduler = diffusers.{scheduler}.from_config({arguments})"


def _call(family: Family, spec: RunSpec, pipeline: str, more: Mapping[str, str]) -> dict[str, str]:
    """The pipeline call's arguments, as code. A stock pipeline gets only those that it accepts."""
    layout, validation = family.layout, spec.validation
    size = sizes_for(validation.resolution, layout.canvas)[0]
    values = {
        "prompt": next(iter(prompts_in(validation)), spec.datasets[0].caption or spec.datasets[0].trigger or "a photo"),
        "negative_prompt": validation.negative_prompt if layout.family.takes_negative_prompt else "",
        "width": size.width,
        "height": size.height,
        "num_frames": validation.frames,
        "num_inference_steps": validation.inference_steps,
        "guidance_rescale": validation.guidance_rescale,
        "max_sequence_length": spec.model.max_text_tokens if layout.family.long_tokenizer else 0,
    }
    arguments = {key: repr(value) for key, value in values.items() if value or key == "prompt"}
    arguments |= {"guidance_scale": repr(validation.guidance)} if validation.HasField("guidance") else {}
    if count := _reference_count(spec, layout.family):
        files = (f'diffusers.utils.load_image("reference-{number + 1}.png")' for number in range(count))
        arguments["image"] = next(files) if count == 1 else f"[{', '.join(files)}]"
        follows_reference = len(buckets_for(validation.resolution.partition(",")[0], layout.canvas)) > 1
        if layout.family.starts_from_image:  # The pipeline would stretch it.
            arguments["image"] = f"PIL.ImageOps.fit({arguments['image']}, {tuple(size)})"
        elif follows_reference:
            del arguments["width"], arguments["height"]
    arguments |= {"output_type": '"pil"'} if layout.family.video else {}
    arguments |= dict.fromkeys(layout.family.usage.switched_off, "False") | dict(more)
    seed = validation.seed if validation.HasField("seed") else spec.seed
    arguments["generator"] = f"torch.Generator().manual_seed({seed})"
    stock = getattr(diffusers, pipeline, None)
    taken = inspect.signature(stock.__call__).parameters if stock else arguments
    return {key: value for key, value in family.card_arguments(arguments).items() if key in taken}


def _saving(spec: RunSpec) -> str:
    if spec.validation.frames > 1:
        fps = leading_dataset(spec.datasets).fps
        return f'diffusers.utils.export_to_video(result.frames[0], "clip.mp4", fps={fps:g})'
    return f'result.{"frames[0]" if spec.validation.frames else "images"}[0].save("image.png")'


def _reference_count(spec: RunSpec, family: FamilyFacts) -> int:
    """Of the first validation image. The edits come after the other prompts."""
    if family.starts_from_image:
        return 1
    edits = spec.validation.edits
    if edits and len(prompts_in(spec.validation)) == len(edits):
        return len(edits[0].references)
    return max(map(reference_count, spec.datasets))
