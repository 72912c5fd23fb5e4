"""The one place where a spec's defaults are filled in. The dry run then chooses those that depend on memory."""

import os
from collections.abc import Sequence
from contextlib import suppress

from tunerd_proto.dataset_files import URL, change_paths, reference_count
from tunerd_proto.v1 import (
    CheckpointSpec,
    DatasetSpec,
    Device,
    LoraSpec,
    Machine,
    ModelSpec,
    ObjectiveSpec,
    OptimizerSpec,
    RunSpec,
    ValidationSpec,
)
from tunerd_trainer.core.buckets import buckets_for
from tunerd_trainer.core.choices import ADAPTERS, OPTIMIZERS, default_rate
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.core.text import PLACEHOLDER
from tunerd_trainer.hardware.topology import default_processes
from tunerd_trainer.models.family_facts import Distilled
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.scheduler import PREDICTIONS
from tunerd_trainer.spec.rules import can_shard, has_compiler
from tunerd_trainer.spec.schedules import CYCLIC_SCHEDULES
from tunerd_trainer.spec.scores import fill_scores
from tunerd_trainer.spec.video import fill_video

DEFAULT_RANK, UNPROMPTED_IMAGES = 16, 4
SYNONYMS = dict.fromkeys(("true", "yes", "on"), "always") | dict.fromkeys(("false", "no", "off"), "never")


def with_defaults(given: RunSpec, machine: Machine, layout: Layout | None) -> RunSpec:
    """Never fails: the checks report invalid values. Without a `layout`, the defaults that need it stay unset."""
    spec = RunSpec(
        model=ModelSpec(quantization="none", text_quantization="none", offload=False),
        method="lora",
        compile="auto",
        gradient_checkpointing="auto",
        sharding="auto",
        seed=42,
        batch_size=1,
        caption_dropout=0,
        deterministic=False,
        optimizer=OptimizerSpec(name="adamw", schedule="constant", warmup_steps=0, weight_decay=0.01, max_grad_norm=1),
        validation=_validation_defaults(layout.distilled(given.model.path) if layout else None),
        checkpoint=CheckpointSpec(every=250, keep=3),
    )
    spec.MergeFrom(given)
    if spec.method in ADAPTERS:
        _fill_lora(spec.lora, layout)
    _fill_optimizer(spec.optimizer, spec.method)
    _fill_objective(spec.objective, layout)
    if layout:
        fill_video(spec, layout)
    _fill_from_device(spec, machine)
    fill_datasets(spec.datasets, _native_resolution(layout) if layout else "", layout)
    fill_datasets(spec.validation.datasets, spec.datasets[0].resolution if spec.datasets else "", layout)
    _fill_trigger(spec)
    for edit in spec.validation.edits:
        edit.references[:] = map(_absolute, list(edit.references))
    if layout:
        _fill_from_model(spec, layout)
    fill_scores(spec, layout)
    return spec


def fill_datasets(datasets: Sequence[DatasetSpec], resolution: str, layout: Layout | None) -> None:
    of_first_real = next((each.resolution for each in datasets if not each.generate), "") or resolution
    for dataset in datasets:
        filled = DatasetSpec(
            resolution=of_first_real if dataset.generate else resolution,
            repeats=1,
            captions="none" if layout and not layout.family.takes_text else "auto",
            folder_repeats=True,
            sizing="area",
            crop="center",
            flip=False,
            background="white",
            max_skipped=0.5,
        )
        filled.MergeFrom(dataset)
        dataset.CopyFrom(filled)
        if layout and reference_count(dataset) and not dataset.HasField("reference_resolution"):
            dataset.reference_resolution = layout.canvas.native_side
        change_paths(dataset, _absolute)


def _fill_trigger(spec: RunSpec) -> None:
    """Replaces the placeholder in validation prompts, as in captions, if the datasets agree on a trigger."""
    if len(triggers := {dataset.trigger for dataset in spec.datasets} - {""}) != 1:
        return
    validation, (trigger,) = spec.validation, triggers
    validation.prompts[:] = [prompt.replace(PLACEHOLDER, trigger) for prompt in validation.prompts]
    for name, prompt in dict(validation.prompt_library).items():
        validation.prompt_library[name] = prompt.replace(PLACEHOLDER, trigger)
    for edit in validation.edits:
        edit.prompt = edit.prompt.replace(PLACEHOLDER, trigger)


def _absolute(path: str) -> str:
    return path if not path or URL.match(path) else os.path.abspath(path)  # noqa: PTH100


def device_for(spec: RunSpec, machine: Machine) -> Device | None:
    """The weakest device of the spec's kind, since the run may get any of them."""
    devices = [device for device in machine.devices if device.kind == spec.device]
    return min(devices, key=lambda device: (device.native_bf16, device.memory_bytes), default=None)


def _validation_defaults(distilled: Distilled | None) -> ValidationSpec:
    steps, guidance = (distilled.inference_steps, distilled.guidance) if distilled else (None, None)
    return ValidationSpec(every=250, inference_steps=steps or 20, guidance=guidance)


def _native_resolution(layout: Layout) -> str:
    side = layout.canvas.native_side
    return f"{side}x{side}" if layout.family.has_one_size else str(side)


def _fill_lora(lora: LoraSpec, layout: Layout | None) -> None:
    if not lora.HasField("rank"):
        lora.rank = DEFAULT_RANK
    if not lora.HasField("alpha"):
        lora.alpha = max(lora.rank, 1) ** (0.5 if lora.rslora else 1)
    if layout and not lora.targets:
        lora.targets.extend(layout.family.lora_targets)


def _fill_optimizer(optimizer: OptimizerSpec, method: str) -> None:
    facts = OPTIMIZERS.get(optimizer.name, OPTIMIZERS["adamw"])
    optimizer.schedule = optimizer.schedule.replace("_", "-")  # As diffusers spells them.
    if not optimizer.HasField("learning_rate"):
        optimizer.learning_rate = default_rate(optimizer.name, method)
    if not optimizer.betas:
        optimizer.betas.extend(facts.betas)
    if optimizer.schedule in CYCLIC_SCHEDULES and not optimizer.HasField("cycles"):
        optimizer.cycles = 2
    if optimizer.schedule == "polynomial" and not optimizer.HasField("power"):
        optimizer.power = 2


def _fill_objective(objective: ObjectiveSpec, layout: Layout | None) -> None:
    bias, ours = objective.timestep_bias, {theirs: name for name, theirs in PREDICTIONS.items()}
    if objective.prediction in ours:  # As diffusers spells it.
        objective.prediction = ours[objective.prediction]
    if objective.noise_offset and not objective.HasField("noise_offset_probability"):
        objective.noise_offset_probability = 1
    if objective.loss == "huber" and not objective.HasField("huber_delta"):
        objective.huber_delta = 0.1
    if bias.strategy and not bias.HasField("multiplier"):
        bias.multiplier = 2
    if bias.strategy in ("earlier", "later") and not bias.HasField("portion"):
        bias.portion = 0.25
    if layout and not layout.family.flow:
        own = str(layout.scheduler.get("prediction_type", "epsilon"))
        objective.prediction = objective.prediction or ours.get(own, own)
        if not objective.HasField("zero_terminal_snr"):
            objective.zero_terminal_snr = bool(layout.scheduler.get("rescale_betas_zero_snr"))


def _fill_from_device(spec: RunSpec, machine: Machine) -> None:
    if spec.device in ("", "auto"):
        spec.device = machine.devices[0].kind
    device = device_for(spec, machine) or machine.devices[0]
    if spec.precision in ("", "auto"):
        spec.precision = "fp32" if device.kind != "cuda" else "bf16" if device.native_bf16 else "fp16"
    if not spec.HasField("tf32"):
        spec.tf32 = device.compute_capability >= 80
    if not spec.HasField("processes"):
        spec.processes = default_processes(machine, spec.device)
    for name in ("compile", "gradient_checkpointing", "sharding"):
        setattr(spec, name, SYNONYMS.get(getattr(spec, name).lower(), getattr(spec, name)))
    if spec.sharding == "auto" and not can_shard(spec):
        spec.sharding = "never"
    # `auto` may fall back to eager mode in one attempt and not the next, which would break determinism.
    is_wanted = device.kind == "cuda" and not spec.deterministic
    if spec.compile == "auto" and not (is_wanted and has_compiler(device, machine)):
        spec.compile = "never"


def _fill_from_model(spec: RunSpec, layout: Layout) -> None:
    if layout.family.default_text_tokens and not spec.model.HasField("max_text_tokens"):
        spec.model.max_text_tokens = layout.family.default_text_tokens
    if layout.embeds_guidance and not spec.model.HasField("embedded_guidance"):
        spec.model.embedded_guidance = 1
    if spec.compile == "auto" and not layout.family.transformer_blocks:
        spec.compile = "never"
    if not layout.family.takes_text and not prompts_in(spec.validation):  # Unconditional models generate too.
        spec.validation.prompts.append("")
        if not spec.validation.HasField("images_per_prompt"):
            spec.validation.images_per_prompt = UNPROMPTED_IMAGES
    if spec.datasets and not spec.validation.resolution:
        with suppress(ValueError):
            first, *others = buckets_for(spec.datasets[0].resolution, layout.canvas)
            # Given only a side, an edit takes the shape of its reference.
            edits = spec.validation.edits or layout.family.starts_from_image or any(map(reference_count, spec.datasets))
            spec.validation.resolution = str(first.width if edits and others else first)
