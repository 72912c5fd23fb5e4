"""From what a rehearsal counted to a choice that fits the device, or to the settings that would."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunerd_proto.internal.job_pb2 import Rehearsal
from tunerd_proto.v1.capabilities_pb2 import Device, Estimate
from tunerd_proto.v1.spec_pb2 import OptimizerSpec, RunSpec
from tunerd_trainer.options import OPTIMIZERS, Weights
from tunerd_trainer.problems import ProblemError, mendable

# The rest is left for the CUDA context, library workspaces and the allocator's gaps.
COMFORTABLE_SHARE = 0.85
ADAPTER_SHARE = 0.01  # Of the base's weights, at most, for a LoRA of the default rank.


@dataclass(frozen=True)
class Counts:
    base: Weights
    text_encoders: Weights
    trained_shapes: Sequence[Sequence[int]]
    # A step's peak beyond weights, gradients and optimizer, from `gradient_checkpointing` and the microbatch size.
    activations: Callable[[str, int], int]
    drawing: int  # A validation image's peak beyond the weights and the optimizer.


def amount(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def step_peak(estimate: Estimate) -> int:
    return estimate.weights + estimate.gradients + estimate.optimizer + estimate.activations


def peak_of(estimate: Estimate) -> int:
    return max(step_peak(estimate), estimate.validation_peak, estimate.text_encoders)


def fit(spec: RunSpec, device: Device, counts: Counts) -> Rehearsal:
    """Prefers no recomputation, then the largest microbatch. Refuses only what exceeds all of the device's memory."""
    room = COMFORTABLE_SHARE * device.memory_bytes
    modes = ("never", "always") if spec.gradient_checkpointing == "auto" else (spec.gradient_checkpointing,)
    even_sizes = sorted({math.ceil(spec.batch_size / parts) for parts in range(1, spec.batch_size + 1)}, reverse=True)
    sizes = [spec.microbatch_size] if spec.HasField("microbatch_size") else even_sizes
    estimate = _fixed_sizes(spec, counts)
    estimate.device_memory = device.memory_bytes
    for mode, size in ((mode, size) for mode in modes for size in sizes):
        estimate.activations = counts.activations(mode, min(size, spec.batch_size))
        if step_peak(estimate) <= room:
            break
    if peak_of(estimate) > device.memory_bytes:
        raise _too_large(spec, device, counts, estimate)
    return Rehearsal(microbatch_size=size, gradient_checkpointing=mode, estimate=estimate)


def _fixed_sizes(spec: RunSpec, counts: Counts, trained_shapes: Sequence[Sequence[int]] = ()) -> Estimate:
    shapes = trained_shapes or counts.trained_shapes
    compute, trained = 4 if spec.precision == "fp32" else 2, 2 if spec.precision == "pure-bf16" else 4
    gradients = sum(map(math.prod, shapes)) * trained
    weights = gradients + (0 if spec.method == "full" else counts.base.bytes(compute, spec.model.quantization))
    optimizer = int(sum(OPTIMIZERS[spec.optimizer.name].state_bytes(shape, trained) for shape in shapes))
    return Estimate(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        validation_peak=weights + optimizer + counts.drawing if spec.validation.prompts else 0,
        text_encoders=counts.text_encoders.bytes(compute, spec.model.text_quantization),
        checkpoint=gradients + optimizer,
    )


def _too_large(spec: RunSpec, device: Device, counts: Counts, estimate: Estimate) -> ProblemError:
    names = ("weights", "gradients", "optimizer", "activations")
    parts = ", ".join(f"{name} {amount(getattr(estimate, name))}" for name in names)
    step = f"A step needs {amount(step_peak(estimate))} ({parts})"
    field, need, _ = next(
        each
        for each in (
            ("model", step, step_peak(estimate)),
            (
                "model.text_quantization",
                f"The text encoders need {amount(estimate.text_encoders)}",
                estimate.text_encoders,
            ),
            ("validation.resolution", f"Validation needs {amount(estimate.validation_peak)}", estimate.validation_peak),
        )
        if each[2] > device.memory_bytes
    )
    remedy = _remedy(spec, device, counts)
    reason = f"{need}, and {device.name or device.id} has {amount(device.memory_bytes)}."
    problem = mendable("MEMORY_TOO_SMALL", field, reason, *([remedy] if remedy else []))
    problem.fix = problem.fix or "Lower the resolution, or use a device with more memory."
    return ProblemError([problem])


def _remedy(given: RunSpec, device: Device, counts: Counts) -> list[str]:
    """Gives things up, the cheapest first, until the run fits with room to spare. Empty if it never does."""
    spec, overrides = RunSpec(), dict[str, str]()
    spec.CopyFrom(given)
    room, shapes = COMFORTABLE_SHARE * device.memory_bytes, counts.trained_shapes
    activations = counts.activations("always", 1)  # None of the changes below raises it.

    def change(key: str, value: str) -> None:
        owner, _, name = key.rpartition(".")
        setattr(getattr(spec, owner) if owner else spec, name, value)
        overrides[key] = value

    def sizes() -> Estimate:
        return _fixed_sizes(spec, counts, shapes)

    def fits() -> bool:
        return max(step_peak(sizes()) + activations, sizes().validation_peak) <= room

    if spec.gradient_checkpointing == "never":
        change("gradient_checkpointing", "auto")
    if spec.microbatch_size > 1:
        overrides["microbatch_size"] = "null"
    if not fits() and spec.precision == "fp32":
        change("precision", "bf16" if device.native_bf16 or device.kind == "cpu" else "fp16")
    if not fits() and spec.method == "full" and device.native_bf16:
        attempt = RunSpec(method="full", precision="pure-bf16", optimizer=OptimizerSpec(name="adamw-bf16"))
        if step_peak(_fixed_sizes(attempt, counts)) + max(activations, counts.drawing) <= room:
            change("precision", "pure-bf16")
            change("optimizer.name", "adamw-bf16")
    if not fits() and spec.method == "full":
        change("method", "lora")
        shapes = [(int(ADAPTER_SHARE * (counts.base.quantizable + counts.base.other)),)]
    for quantization in ("int8-quanto", "int4-quanto"):
        if not fits() and spec.model.quantization not in ("int4-quanto", "nf4-bnb"):
            change("model.quantization", quantization)
        if sizes().text_encoders > room:
            change("model.text_quantization", quantization)
    return [f"{key}={value}" for key, value in overrides.items()] if fits() and sizes().text_encoders <= room else []
