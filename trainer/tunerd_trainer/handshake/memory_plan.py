"""Uses a dry run's counts to choose settings that fit the device, or to suggest overrides that would."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter

from tunerd_proto.internal import DryRun
from tunerd_proto.units import format_memory
from tunerd_proto.v1 import Device, Estimate, Machine, RunSpec
from tunerd_trainer.core.choices import ALL_BLOCKS, OPTIMIZERS, TextEncoders, Weights, pinned_bytes, recomputed_blocks
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.hardware.known_devices import is_assumed
from tunerd_trainer.hardware.topology import local_processes
from tunerd_trainer.problems import ProblemError, fixable
from tunerd_trainer.spec.defaults import device_for
from tunerd_trainer.spec.rules import can_compile, can_shard

# The rest is left for the CUDA context, library workspaces and the allocator's gaps.
COMFORTABLE_SHARE = 0.85
ADAPTER_SHARE = 0.01  # An upper bound on the size of a default-rank LoRA, as a share of the base's weights.


@dataclass(frozen=True)
class Counts:
    base: Weights
    text_encoders: TextEncoders
    trained_shapes: Sequence[Sequence[int]]
    # (blocks recomputed, microbatch size, is sharded) -> a step's peak beyond weights, gradients and optimizer.
    activations: Callable[[int, int, bool], int]
    blocks: Callable[[], int]  # The number of blocks that can be recomputed. A call may run a pass.
    gathered: int  # The most weights that a sharded run gathers at once.
    validation: int  # A validation image's peak beyond the weights and the optimizer.


def samples_per_process(spec: RunSpec) -> int:
    return math.ceil(spec.batch_size / spec.processes)


def step_peak(estimate: Estimate) -> int:
    return estimate.weights_bytes + estimate.gradients_bytes + estimate.optimizer_bytes + estimate.activations_bytes


def peak_of(estimate: Estimate) -> int:
    return max(step_peak(estimate), estimate.validation_peak_bytes, estimate.text_encoders_bytes)


def host_memory_for(spec: RunSpec, machine: Machine) -> float:
    """The RAM that each process may pin. Unlimited on an assumed machine, where only the device is known."""
    if is_assumed(machine):
        return math.inf
    return COMFORTABLE_SHARE * machine.devices[-1].memory_bytes / local_processes(spec, machine)


def fit(spec: RunSpec, machine: Machine, counts: Counts) -> DryRun:
    """Prefers no recomputation, then no sharding, then the largest microbatch. Refuses only what cannot fit."""
    device = device_for(spec, machine)
    assert device  # `check_rules` refuses a missing device.
    if device.kind == "cpu":
        device = Device(kind="cpu", name=device.name or device.id, memory_bytes=device.memory_bytes // spec.processes)
    share = samples_per_process(spec)
    even_sizes = sorted({math.ceil(share / parts) for parts in range(1, share + 1)}, reverse=True)
    sizes = [spec.microbatch_size] if spec.HasField("microbatch_size") else even_sizes
    shardings = ("never", "always") if spec.sharding == "auto" else (spec.sharding,)
    estimates = {sharding: _fixed_sizes(spec, counts, sharding == "always") for sharding in shardings}
    plans = ((blocks, *plan) for blocks in _recomputations(spec, counts) for plan in product(shardings, sizes))
    for recomputed, sharding, size in plans:
        estimate = estimates[sharding]
        blocks, is_sharded = recomputed_blocks(recomputed), sharding == "always"
        estimate.activations_bytes = counts.activations(blocks, min(size, share), is_sharded)
        if step_peak(estimate) <= COMFORTABLE_SHARE * device.memory_bytes:
            break
    estimate.device_memory_bytes = device.memory_bytes
    if peak_of(estimate) > device.memory_bytes:
        raise _too_large(spec, device, machine, counts, estimate)
    if (pinned := pinned_bytes(estimate.offloaded_bytes)) > (host := host_memory_for(spec, machine)):
        reason = f"Offloading pins {format_memory(pinned)} of RAM, but each process has only {format_memory(host)}."
        raise _error_with_fixes("model.offload", reason, spec, device, machine, counts)
    return DryRun(microbatch_size=size, gradient_checkpointing=recomputed, sharding=sharding, estimate=estimate)


def _recomputations(spec: RunSpec, counts: Counts) -> Iterator[str]:
    if spec.gradient_checkpointing != "auto":
        yield spec.gradient_checkpointing
        return
    yield "never"
    yield from map(str, range(1, counts.blocks()))
    yield "always"


def _compute_width(spec: RunSpec) -> int:
    return 4 if spec.precision == "fp32" else 2


def _fixed_sizes(spec: RunSpec, counts: Counts, is_sharded: bool) -> Estimate:
    shapes, parts = counts.trained_shapes, spec.processes if is_sharded else 1
    compute, trained = _compute_width(spec), 2 if spec.precision == "pure-bf16" else 4
    learned = sum(map(math.prod, shapes)) * trained
    state = int(sum(OPTIMIZERS[spec.optimizer.name].state_bytes(shape, trained) for shape in shapes))
    state += 4 * sum(map(math.prod, shapes)) if spec.ema.decay else 0
    set_aside = learned if spec.ema.decay else 0  # The trained weights, while validation uses the EMA.
    offloaded = counts.base.quantizable * compute if spec.model.offload else 0
    gathered = counts.gathered if is_sharded else 0
    frozen = 0 if spec.method == "full" else counts.base.bytes(compute, spec.model.quantization) - offloaded
    weights = frozen + learned // parts + gathered * compute
    validation = weights + (state + set_aside) // parts + counts.validation
    return Estimate(
        weights_bytes=weights,
        gradients_bytes=learned // parts + gathered * trained,
        optimizer_bytes=state // parts,
        validation_peak_bytes=validation if prompts_in(spec.validation) else 0,
        text_encoders_bytes=counts.text_encoders.bytes(compute, spec.model.text_quantization),
        checkpoint_bytes=learned + state,
        export_bytes=learned,
        offloaded_bytes=offloaded,
    )


def _too_large(spec: RunSpec, device: Device, machine: Machine, counts: Counts, estimate: Estimate) -> ProblemError:
    names, memory = ("weights", "gradients", "optimizer", "activations"), format_memory(device.memory_bytes)
    parts = ", ".join(f"{name} {format_memory(getattr(estimate, name + '_bytes'))}" for name in names)
    needs = {
        "model": (f"A step needs {{}} ({parts})", step_peak(estimate)),
        "model.text_quantization": ("The text encoders need {}", estimate.text_encoders_bytes),
        "validation.resolution": ("Validation needs {}", estimate.validation_peak_bytes),
    }
    field, (need, size) = next(each for each in needs.items() if each[1][1] > device.memory_bytes)
    reason = f"{need.format(format_memory(size))}, but {device.name or device.id} has {memory}."
    return _error_with_fixes(field, reason, spec, device, machine, counts)


def _error_with_fixes(
    field: str, reason: str, spec: RunSpec, device: Device, machine: Machine, counts: Counts
) -> ProblemError:
    fixes = [_overrides_to_fit(spec, device, machine, counts, offloads) for offloads in (False, device.kind == "cuda")]
    problem = fixable("MEMORY_TOO_SMALL", field, reason, *dict.fromkeys(map(tuple, filter(None, fixes))))
    problem.fix = problem.fix or "Lower the resolution, or use a device with more memory."
    return ProblemError([problem])


def _overrides_to_fit(given: RunSpec, device: Device, machine: Machine, counts: Counts, offloads: bool) -> list[str]:
    """Adds overrides, the least costly first, until the run fits with room to spare. Empty if it never fits."""
    spec, overrides = deepcopy(given), dict[str, str]()
    room = COMFORTABLE_SHARE * device.memory_bytes
    activations = counts.activations(ALL_BLOCKS, 1, False)  # None of the changes below raises it.

    def change(key: str, value: str | bool) -> None:
        owner, _, name = key.rpartition(".")
        setattr(getattr(spec, owner) if owner else spec, name, value)
        overrides[key] = str(value).lower()

    def sizes() -> Estimate:
        return _fixed_sizes(spec, counts, spec.sharding != "never" and can_shard(spec))

    def fits() -> bool:
        return max(step_peak(sizes()) + activations, sizes().validation_peak_bytes) <= room

    if spec.gradient_checkpointing not in ("auto", "always"):
        change("gradient_checkpointing", "auto")
    if spec.microbatch_size > 1:
        overrides["microbatch_size"] = "null"
    if not fits() and spec.precision == "fp32":
        change("precision", "bf16" if device.native_bf16 or device.kind == "cpu" else "fp16")
    if not fits() and spec.method == "full":
        room_for_state = room - max(activations, counts.validation)
        for key, value in _leaner_full_fine_tune(spec, device, counts, room_for_state).items():
            change(key, value)
    if "optimizer.name" in overrides and given.optimizer.name == "prodigy":  # Prodigy's rate is a factor near 1.
        overrides["optimizer.learning_rate"] = "null"
    if not fits() and spec.method == "full":
        change("method", "lora")
        counts = replace(counts, trained_shapes=[(int(ADAPTER_SHARE * (counts.base.quantizable + counts.base.other)),)])
    fits_in_ram = pinned_bytes(counts.base.quantizable * _compute_width(spec)) <= host_memory_for(spec, machine)
    if spec.model.offload and not fits_in_ram:
        change("model.offload", False)
    elif not fits() and offloads and fits_in_ram and spec.model.quantization == "none":
        change("model.offload", True)
    # Unpacking nf4 moves a fifth of the bytes that quanto's 4 bits do.
    for quantization in ("int8-quanto", "nf4-bnb" if "bitsandbytes" in machine.libraries else "int4-quanto"):
        if not fits() and not spec.model.offload and spec.model.quantization not in ("int4-quanto", "nf4-bnb"):
            change("model.quantization", quantization)
        if sizes().text_encoders_bytes > room:
            change("model.text_quantization", quantization)
    if spec.sharding == "always" and not can_shard(spec):
        change("sharding", "auto")
    if spec.compile == "always" and not can_compile(spec):
        change("compile", "auto")
    if not fits() or sizes().text_encoders_bytes > room:
        return []
    return [f"{key}={value}" for key, value in overrides.items()]


def _leaner_full_fine_tune(spec: RunSpec, device: Device, counts: Counts, room: float) -> dict[str, str]:
    """The changes that fit a full fine-tune's weights, gradients and optimizer in `room`: sharding, then bf16."""
    sharding_optimizer = "adamw-bf16" if spec.precision == "pure-bf16" else "adamw"
    choices = [(spec.precision, name) for name in (spec.optimizer.name, sharding_optimizer)]
    for precision, name in [*choices, ("pure-bf16", "adamw-bf16")] if device.native_bf16 else choices:
        attempt = RunSpec(method="full", precision=precision, processes=spec.processes, ema=spec.ema)
        attempt.optimizer.name = name
        if step_peak(_fixed_sizes(attempt, counts, can_shard(attempt))) <= room:
            wanted = {"precision": precision, "optimizer.name": name}
            changes = {key: value for key, value in wanted.items() if attrgetter(key)(spec) != value}
            return changes | ({"sharding": "auto"} if spec.sharding == "never" and can_shard(attempt) else {})
    return {}
