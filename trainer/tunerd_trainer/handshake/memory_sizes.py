"""Turns a dry run's counts into the bytes that a spec takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunerd_proto.v1 import Estimate, Machine, RunSpec
from tunerd_trainer.core.choices import (
    COMFORTABLE_SHARE,
    OFFLOAD_BUFFERS,
    OPTIMIZERS,
    TextEncoders,
    Weights,
    compute_width,
    spread_evenly,
)
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.core.text_settings import encodes_captions_live
from tunerd_trainer.handshake.step_time import Work
from tunerd_trainer.hardware.known_devices import is_assumed
from tunerd_trainer.hardware.topology import local_processes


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
    block_weights: Sequence[int]  # The quantizable weights of each block that can be offloaded.
    work: Callable[[int, int], tuple[Work, Work]]  # (blocks recomputed, microbatch size) -> forward and backward.
    clip_encoding: int = 0  # A video model's peak while it encodes a clip.
    experts: int = 1  # The denoisers on the device, of which a pass runs one.


def samples_per_process(spec: RunSpec) -> int:
    return math.ceil(spec.batch_size / spec.processes)


def generates_images(spec: RunSpec) -> bool:
    return bool(prompts_in(spec.validation)) or any(dataset.generate for dataset in spec.datasets)


def step_peak(estimate: Estimate) -> int:
    return estimate.weights_bytes + estimate.gradients_bytes + estimate.optimizer_bytes + estimate.activations_bytes


def peak_of(estimate: Estimate) -> int:
    return max(
        step_peak(estimate), estimate.validation_peak_bytes, estimate.text_encoders_bytes, estimate.clip_encoding_bytes
    )


def host_memory_for(spec: RunSpec, machine: Machine) -> float:
    """The RAM that each process may pin. Unlimited on an assumed machine, where only the device is known."""
    if is_assumed(machine):
        return math.inf
    return COMFORTABLE_SHARE * machine.devices[-1].memory_bytes / local_processes(spec, machine)


def fixed_sizes(spec: RunSpec, counts: Counts, is_sharded: bool, offloaded_blocks: int = 0) -> Estimate:
    shapes, parts = counts.trained_shapes, spec.processes if is_sharded else 1
    compute, trained = compute_width(spec), 2 if spec.precision == "pure-bf16" else 4
    learned = sum(map(math.prod, shapes)) * trained
    state = int(sum(OPTIMIZERS[spec.optimizer.name].state_bytes(shape, trained) for shape in shapes))
    state += 4 * sum(map(math.prod, shapes)) if spec.ema.decay else 0
    has_average = spec.ema.decay or OPTIMIZERS[spec.optimizer.name].averages_weights
    set_aside = learned if has_average else 0  # The trained weights, while validation uses their average.
    blocks = spread_evenly(counts.block_weights, offloaded_blocks)
    on_host = [Weights(each, 0).bytes(compute, spec.model.quantization) for each in blocks]
    offloaded, buffers = sum(on_host), OFFLOAD_BUFFERS * max(on_host, default=0)
    gathered = counts.gathered if is_sharded else 0
    base = counts.base.bytes(compute, spec.model.quantization) - offloaded + buffers
    frozen = 0 if spec.method == "full" else base
    text_encoders = counts.text_encoders.bytes(compute, spec.model.text_quantization)
    weights = frozen + learned // parts + gathered * compute + (text_encoders if encodes_captions_live(spec) else 0)
    validation = weights + (state + set_aside) // parts + counts.validation
    if any(dataset.generate for dataset in spec.datasets):  # That is done with the whole model on one device.
        validation = max(validation, base + counts.validation)
    return Estimate(
        weights_bytes=weights,
        gradients_bytes=learned // parts + gathered * trained,
        optimizer_bytes=state // parts,
        validation_peak_bytes=validation if generates_images(spec) else 0,
        text_encoders_bytes=text_encoders,
        clip_encoding_bytes=counts.clip_encoding,
        checkpoint_bytes=learned + state,
        export_bytes=learned,
        offloaded_bytes=offloaded,
    )
