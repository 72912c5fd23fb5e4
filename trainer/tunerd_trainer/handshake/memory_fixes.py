"""Explains why a spec does not fit the device, and finds overrides with which it would."""

from copy import deepcopy
from dataclasses import replace
from operator import attrgetter

from tunerd_proto.units import format_memory
from tunerd_proto.v1 import Device, Estimate, Machine, RunSpec
from tunerd_trainer.core.choices import ALL_BLOCKS, COMFORTABLE_SHARE, QUANTIZATIONS, pinned_bytes
from tunerd_trainer.core.text_settings import encodes_captions_live
from tunerd_trainer.handshake.memory_sizes import Counts, fixed_sizes, host_memory_for, step_peak
from tunerd_trainer.problems import ProblemError, fixable
from tunerd_trainer.spec.rules import can_shard

ADAPTER_SHARE = 0.01  # An upper bound on the size of a default-rank LoRA, as a share of the base's weights.


def too_large(spec: RunSpec, device: Device, machine: Machine, counts: Counts, estimate: Estimate) -> ProblemError:
    names, memory = ("weights", "gradients", "optimizer", "activations"), format_memory(device.memory_bytes)
    parts = ", ".join(f"{name} {format_memory(getattr(estimate, name + '_bytes'))}" for name in names)
    needs = {
        "model": (f"A step needs {{}} ({parts})", step_peak(estimate)),
        "model.text_quantization": ("The text encoders need {}", estimate.text_encoders_bytes),
        "validation.resolution": ("Validation needs {}", estimate.validation_peak_bytes),
        "datasets": ("Encoding a clip needs {}", estimate.clip_encoding_bytes),
    }
    field, (need, size) = next(each for each in needs.items() if each[1][1] > device.memory_bytes)
    reason = f"{need.format(format_memory(size))}, but {device.name or device.id} has {memory}."
    return error_with_fixes(field, reason, spec, device, machine, counts)


def error_with_fixes(
    field: str, reason: str, spec: RunSpec, device: Device, machine: Machine, counts: Counts
) -> ProblemError:
    fixes = [_overrides_to_fit(spec, device, machine, counts, offloads) for offloads in (False, device.kind == "cuda")]
    if fixes[0] and set(fixes[0]) <= set(fixes[1]):
        del fixes[1]
    problem = fixable("MEMORY_TOO_SMALL", field, reason, *dict.fromkeys(map(tuple, filter(None, fixes))))
    if not problem.fix and spec.model.vae_tiling:
        tiles = "" if spec.model.vae_tiling in ("auto", "always") else "start a run with model.vae_tiling: always, "
        problem.fix = f"Lower `frames` (to 1 for a dataset of stills) or the resolution, {tiles}or use a larger device."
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
        """With as many blocks offloaded as the host has room for."""
        is_sharded, most = (
            spec.sharding != "never" and can_shard(spec),
            len(counts.block_weights) if spec.model.offload else 0,
        )
        estimates = (fixed_sizes(spec, counts, is_sharded, blocks) for blocks in range(most, -1, -1))
        return next(each for each in estimates if pinned_bytes(each.offloaded_bytes) <= host_memory_for(spec, machine))

    def fits() -> bool:
        return max(step_peak(sizes()) + activations, sizes().validation_peak_bytes) <= room

    if spec.gradient_checkpointing not in ("auto", "always"):
        change("gradient_checkpointing", "auto")
    if spec.microbatch_size > 1:
        overrides["microbatch_size"] = "null"
    if spec.model.offload and spec.model.HasField("offloaded_blocks"):
        overrides["model.offloaded_blocks"] = "null"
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
    if not fits() and offloads and not spec.model.offload:
        change("model.offload", True)
    # Unpacking nf4 moves a fifth of the bytes that quanto's 4 bits do.
    for quantization in ("int8-quanto", "nf4-bnb" if "bitsandbytes" in machine.libraries else "int4-quanto"):
        # Text encoders that stay on the device come first, since quantizing them does not slow the denoiser.
        is_resident = encodes_captions_live(spec) and counts.text_encoders.weights.quantizable > 0
        if not fits() and is_resident and _bits(quantization) < _bits(spec.model.text_quantization):
            change("model.text_quantization", quantization)
        if not fits() and _bits(quantization) < _bits(spec.model.quantization):
            change("model.quantization", quantization)
        if sizes().text_encoders_bytes > room:
            change("model.text_quantization", quantization)
    if spec.sharding == "always" and not can_shard(spec):
        change("sharding", "auto")
    if not fits() or max(sizes().text_encoders_bytes, counts.clip_encoding) > room:
        return []
    return [f"{key}={value}" for key, value in overrides.items()]


def _bits(quantization: str) -> float:
    return QUANTIZATIONS[quantization].bits if quantization in QUANTIZATIONS else 16


def _leaner_full_fine_tune(spec: RunSpec, device: Device, counts: Counts, room: float) -> dict[str, str]:
    """The changes that fit a full fine-tune's weights, gradients and optimizer in `room`: sharding, then bf16."""
    sharding_optimizer = "adamw-bf16" if spec.precision == "pure-bf16" else "adamw"
    choices = [(spec.precision, name) for name in (spec.optimizer.name, sharding_optimizer)]
    for precision, name in [*choices, ("pure-bf16", "adamw-bf16")] if device.native_bf16 else choices:
        attempt = RunSpec(
            method="full", precision=precision, processes=spec.processes, ema=spec.ema, datasets=spec.datasets
        )
        attempt.optimizer.name, attempt.model.experts = name, spec.model.experts
        if step_peak(fixed_sizes(attempt, counts, can_shard(attempt))) <= room:
            wanted = {"precision": precision, "optimizer.name": name}
            changes = {key: value for key, value in wanted.items() if attrgetter(key)(spec) != value}
            return changes | ({"sharding": "auto"} if spec.sharding == "never" and can_shard(attempt) else {})
    return {}
