"""The one place where a spec's defaults are filled in and its `auto` values decided."""

from collections.abc import Iterable
from contextlib import suppress

from tunerd_proto.v1.capabilities_pb2 import Device, Machine
from tunerd_proto.v1.spec_pb2 import (
    CheckpointSpec,
    DatasetSpec,
    LoraSpec,
    ModelSpec,
    OptimizerSpec,
    RunSpec,
    ValidationSpec,
)
from tunerd_trainer.data.buckets import buckets_for
from tunerd_trainer.models.layout import Layout

DEFAULT_RANK = 16
SWITCHES = dict.fromkeys(("true", "yes", "on"), "always") | dict.fromkeys(("false", "no", "off"), "never")
MICROBATCH_PIXELS = 1024 * 1024


def with_defaults(given: RunSpec, machine: Machine, layout: Layout | None) -> RunSpec:
    """Never fails: what is wrong is left for the rules to name. Without a `layout`, what depends on it stays unset."""
    spec = RunSpec(
        model=ModelSpec(quantization="none"),
        method="lora",
        processes=1,
        seed=42,
        batch_size=1,
        caption_dropout=0,
        deterministic=False,
        optimizer=OptimizerSpec(
            name="adamw",
            learning_rate=1e-5 if given.method == "full" else 1e-4,
            schedule="constant",
            warmup_steps=0,
            weight_decay=0.01,
            betas=None if given.optimizer.betas else (0.9, 0.999),
            max_grad_norm=1,
        ),
        validation=ValidationSpec(every=250, inference_steps=20),
        checkpoint=CheckpointSpec(every=250, keep=3),
    )
    spec.MergeFrom(given)
    if spec.method == "lora":
        rank = spec.lora.rank if spec.lora.HasField("rank") else DEFAULT_RANK
        targets = layout.family.lora_targets if layout and not spec.lora.targets else ()
        spec.lora.MergeFrom(
            LoraSpec(rank=rank, alpha=None if spec.lora.HasField("alpha") else max(rank, 1), targets=targets)
        )
    _decide_autos(spec, machine)
    fill_datasets(spec.datasets, str(layout.canvas.native_side) if layout else "")
    if layout:
        _fill_from_model(spec, layout)
    return spec


def fill_datasets(datasets: Iterable[DatasetSpec], resolution: str) -> None:
    for dataset in datasets:
        dataset.resolution = dataset.resolution or resolution
        if not dataset.HasField("repeats"):
            dataset.repeats = 1


def device_for(spec: RunSpec, machine: Machine) -> Device | None:
    return next((device for device in machine.devices if device.kind == spec.device), None)


def _decide_autos(spec: RunSpec, machine: Machine) -> None:
    if spec.device in ("", "auto"):
        spec.device = machine.devices[0].kind
    device = device_for(spec, machine) or machine.devices[0]
    half = "bf16" if device.native_bf16 else "fp16"
    automatic = {
        "precision": half if device.kind == "cuda" else "fp32",
        "compile": "never",
        "gradient_checkpointing": "never" if device.kind == "cpu" else "always",
    }
    for name, value in automatic.items():
        if getattr(spec, name) in ("", "auto"):
            setattr(spec, name, value)
    for name in ("compile", "gradient_checkpointing"):
        setattr(spec, name, SWITCHES.get(getattr(spec, name).lower(), getattr(spec, name)))


def _fill_from_model(spec: RunSpec, layout: Layout) -> None:
    if layout.family.default_text_tokens and not spec.model.HasField("max_text_tokens"):
        spec.model.max_text_tokens = layout.family.default_text_tokens
    if layout.denoiser.get("guidance_embeds") and not spec.model.HasField("embedded_guidance"):
        spec.model.embedded_guidance = 1
    with suppress(ValueError):
        sizes = [buckets_for(dataset.resolution, layout.canvas)[0] for dataset in spec.datasets]
        if sizes and not spec.validation.resolution:
            spec.validation.resolution = str(sizes[0])
        if sizes and not spec.HasField("microbatch_size"):
            fitting = MICROBATCH_PIXELS // max(size.width * size.height for size in sizes)
            spec.microbatch_size = max(1, min(fitting, spec.batch_size))
