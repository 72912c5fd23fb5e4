"""The defaults and checks of the keys for video models: their clips, their experts and their VAE's tiles."""

import re
from collections.abc import Iterator, Sequence

from tunerd_proto.v1 import DatasetSpec, Machine, Problem, RunSpec
from tunerd_trainer.core.buckets import Canvas
from tunerd_trainer.core.choices import ADAPTERS, VIDEO_LIBRARIES
from tunerd_trainer.core.clips import MAX_FRAMES, leading_dataset
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.datasets import MAX_DATASETS
from tunerd_trainer.spec.priors import cannot_generate
from tunerd_trainer.spec.values import Range, range_problems

DEFAULT_FRAMES = 33
FPS = Range(1, 120, 16)
CLIP_KEYS = ("frames", "min_frames", "fps", "clip_start", "frame_folders")


def fill_clips(datasets: Sequence[DatasetSpec], earlier: Sequence[DatasetSpec], layout: Layout) -> None:
    """`earlier` are the datasets that the run began with, if these are held out or swapped in."""
    if not layout.family.video:
        return
    first = leading_dataset(earlier) if earlier else DatasetSpec()
    for dataset in datasets:
        filled = DatasetSpec(
            frames=1 if dataset.generate else first.frames or DEFAULT_FRAMES,
            fps=first.fps or layout.family.video.fps(layout.index),
            clip_start="0",
        )
        filled.MergeFrom(dataset)
        dataset.CopyFrom(filled)


def fill_video(spec: RunSpec, layout: Layout) -> None:
    if layout.experts:
        spec.model.experts = spec.model.experts or "both"
    if layout.family.video and spec.datasets:
        fill_clips(spec.datasets, (), layout)
        fill_clips(spec.validation.datasets, spec.datasets, layout)
        spec.model.vae_tiling = spec.model.vae_tiling or "auto"
        if not spec.validation.HasField("frames"):
            spec.validation.frames = _nearest_length(leading_dataset(spec.datasets).frames, layout.canvas)


def clip_problems(datasets: Sequence[DatasetSpec], layout: Layout, key: str = "datasets") -> Iterator[Problem]:
    for index, dataset in enumerate(datasets[:MAX_DATASETS]):
        field = f"{key}[{index}]"
        if not layout.family.video:
            given = (each.name for each, _ in dataset.ListFields() if each.name in CLIP_KEYS)
            yield from _only_for_video([f"{field}.{name}" for name in given], layout)
            continue
        yield from _length_problems(f"{field}.frames", dataset.frames, layout.canvas)
        yield from range_problems(f"{field}.fps", dataset.fps, FPS)
        if 0 < dataset.frames < dataset.min_frames:
            reason = f"min_frames, {dataset.min_frames}, is more than frames, {dataset.frames}."
            yield fixable("OUT_OF_RANGE", f"{field}.min_frames", reason, [f"{field}.min_frames=null"])
        elif dataset.HasField("min_frames"):
            yield from _length_problems(f"{field}.min_frames", dataset.min_frames, layout.canvas)
        if not re.fullmatch(r"random|[0-9]{0,5}\.?[0-9]{1,9}", dataset.clip_start):
            reason = f"{dataset.clip_start[:80]!r} is neither `random` nor a number of seconds."
            yield fixable("UNKNOWN_VALUE", f"{field}.clip_start", reason, [f"{field}.clip_start=0"])
        if dataset.generate and layout.family.starts_from_image:
            yield cannot_generate(field, f"{layout.family.name} needs a first frame")
        elif dataset.generate and dataset.frames > 1:
            yield fixable("OUT_OF_RANGE", f"{field}.frames", "Only stills are generated.", [f"{field}.frames=1"])


def validation_length_problems(spec: RunSpec, layout: Layout) -> Iterator[Problem]:
    if spec.validation.HasField("frames") and layout.family.video:
        yield from _length_problems("validation.frames", spec.validation.frames, layout.canvas)
    elif spec.validation.HasField("frames"):
        yield from _only_for_video(["validation.frames"], layout)


def video_problems(spec: RunSpec, layout: Layout, machine: Machine) -> Iterator[Problem]:
    yield from validation_length_problems(spec, layout)
    yield from _expert_problems(spec, layout)
    if not layout.family.video:
        yield from _only_for_video(["model.vae_tiling"] if spec.model.vae_tiling else [], layout)
    elif missing := [name for name in VIDEO_LIBRARIES if name not in machine.libraries]:
        reason = f"{layout.family.name} is a video model, and needs the `video` extra. Missing: {', '.join(missing)}."
        fix = "Install tunerd[server,video] where the training runs. A running daemon must then be restarted."
        yield Problem(code="EXTRA_MISSING", field="model.path", reason=reason, fix=fix)


def _expert_problems(spec: RunSpec, layout: Layout) -> Iterator[Problem]:
    if spec.model.experts and not layout.experts:
        reason = "The model has one denoiser, so there is no expert to choose."
        yield fixable("FAMILY_UNSUPPORTED", "model.experts", reason, ["model.experts=null"])
    files = {
        "model.path": layout.is_in_single_file(layout.family.denoiser),
        "model.assistant_lora": spec.model.assistant_lora,
        "lora.init": spec.lora.init and spec.method in ADAPTERS,
    }
    for key in (key for key, is_given in files.items() if is_given and len(layout.experts) > 1):
        reason = f"{key} is a file for one of the model's two experts, so the run must train that one alone."
        yield fixable("REQUIRED", "model.experts", reason, *([f"model.experts={each.name}"] for each in layout.experts))


def _length_problems(field: str, frames: int, canvas: Canvas) -> Iterator[Problem]:
    if frames != (nearest := _nearest_length(frames, canvas)):
        reason = f"A clip has {canvas.frame_multiple}n + 1 frames, from 1 to {MAX_FRAMES}, so it cannot have {frames}."
        yield fixable("OUT_OF_RANGE", field, reason, [f"{field}={nearest}"])


def _nearest_length(frames: int, canvas: Canvas) -> int:
    return canvas.longest_clip(min(max(frames + canvas.frame_multiple // 2, 1), MAX_FRAMES))


def _only_for_video(keys: Sequence[str], layout: Layout) -> Iterator[Problem]:
    if keys:
        models = " and ".join(name for name, facts in FAMILIES.items() if facts.video)
        reason = f"{keys[0]} is for the video models, {models}, but this model is {layout.family.name}."
        yield fixable("FAMILY_UNSUPPORTED", keys[0], reason, [f"{key}=null" for key in keys])
