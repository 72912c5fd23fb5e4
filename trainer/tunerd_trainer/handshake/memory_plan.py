"""Uses a dry run's counts to choose the settings that fit the device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from tunerd_proto.internal import DryRun, StepTimes
from tunerd_proto.units import format_memory
from tunerd_proto.v1 import Device, Estimate, Machine, RunSpec
from tunerd_trainer.core.choices import COMFORTABLE_SHARE, OFFLOAD_BUFFERS, pinned_bytes, recomputed_blocks
from tunerd_trainer.handshake.memory_fixes import error_with_fixes, too_large
from tunerd_trainer.handshake.memory_sizes import (
    Counts,
    fixed_sizes,
    generates_images,
    host_memory_for,
    peak_of,
    samples_per_process,
    step_peak,
)
from tunerd_trainer.handshake.step_time import Timing
from tunerd_trainer.hardware.rates import rates_of
from tunerd_trainer.spec.defaults import device_for


def fit(spec: RunSpec, machine: Machine, counts: Counts) -> DryRun:
    """Prefers no recomputation, then no sharding, then the largest microbatch. Refuses only what cannot fit.

    With offloading, which can take the place of any of these, it takes the plan with the shortest predicted step.
    """
    device = device_for(spec, machine)
    assert device  # `check_rules` refuses a missing device.
    rates = rates_of(device, max(1, machine.threads / spec.processes))
    if device.kind == "cpu":
        device = Device(kind="cpu", name=device.name or device.id, memory_bytes=device.memory_bytes // spec.processes)
    planner = _Planner(spec, counts, COMFORTABLE_SHARE * device.memory_bytes, host_memory_for(spec, machine))
    plan = planner.best(timing := Timing(spec, rates, spec.model.quantization, spec.compile != "never"))
    estimate = plan.estimate
    estimate.device_memory_bytes, estimate.timed_as = device.memory_bytes, rates.name
    if peak_of(estimate) > device.memory_bytes:
        raise too_large(spec, device, machine, counts, estimate)
    if (pinned := pinned_bytes(estimate.offloaded_bytes)) > (host := planner.host_room):
        reason = f"Offloading pins {format_memory(pinned)} of RAM, but each process has only {format_memory(host)}."
        raise error_with_fixes("model.offload", reason, spec, device, machine, counts)
    plan.eager.CopyFrom(planner.step_times(plan, replace(timing, is_compiled=False)))
    plan.compiled.CopyFrom(planner.step_times(plan, replace(timing, is_compiled=True)))
    return plan


def fit_with_tiles(spec: RunSpec, machine: Machine, whole: Counts, tiled: Counts) -> DryRun:
    """For a video model. Tiles change the result a little, so the VAE uses them only where it lacks the room."""
    device, tiling = device_for(spec, machine), spec.model.vae_tiling
    assert device
    room = COMFORTABLE_SHARE * device.memory_bytes / (spec.processes if device.kind == "cpu" else 1)
    if tiling == "auto" and whole.clip_encoding > room:
        tiling = "always"
    choices = {"never": whole, "decoding": replace(whole, validation=tiled.validation), "always": tiled}
    plan = fit(spec, machine, choices["decoding" if tiling == "auto" else tiling])
    if tiling == "auto":
        estimate = plan.estimate  # A run with no prompts may be given some later.
        held = max(estimate.validation_peak_bytes - tiled.validation, estimate.weights_bytes + estimate.optimizer_bytes)
        tiling = "decoding" if held + whole.validation > room else "never"
        if generates_images(spec) and tiling == "never":
            estimate.validation_peak_bytes = held + whole.validation
    plan.vae_tiling = tiling
    return plan


@dataclass(frozen=True)
class _Planner:
    spec: RunSpec
    counts: Counts
    device_room: float
    host_room: float

    def best(self, timing: Timing) -> DryRun:
        """If no plan fits with room to spare, the one that takes the least memory."""
        fitting = []
        for plan in self._plans():
            if step_peak(plan.estimate) <= self.device_room:
                fitting.append(plan)
                if not plan.offloaded_blocks:  # The plans after it recompute or split more, and gain nothing.
                    break
        return min(fitting, key=lambda plan: self._step_seconds(plan, timing), default=plan)

    def step_times(self, plan: DryRun, timing: Timing) -> StepTimes:
        in_8_bits = self._step_seconds(plan, replace(timing, quantization="int8-w8a8"))
        return StepTimes(planned=self._step_seconds(plan, timing), with_int8_products=in_8_bits)

    def _plans(self) -> Iterator[DryRun]:
        """From the most memory to the least, each with the fewest offloaded blocks that make it fit."""
        spec, share = self.spec, samples_per_process(self.spec)
        even_sizes = sorted({math.ceil(share / parts) for parts in range(1, share + 1)}, reverse=True)
        sizes = [spec.microbatch_size] if spec.HasField("microbatch_size") else even_sizes
        shardings = ("never", "always") if spec.sharding == "auto" else (spec.sharding,)
        offloads = {sharding: self._offloads(sharding == "always") for sharding in shardings}
        for recomputed in self._recomputations():
            for sharding, size in product(shardings, sizes):
                plan = DryRun(microbatch_size=size, gradient_checkpointing=recomputed, sharding=sharding)
                step = self.counts.activations(recomputed_blocks(recomputed), min(size, share), sharding == "always")
                for plan.offloaded_blocks, estimate in offloads[sharding].items():
                    estimate.activations_bytes = step
                    plan.estimate.CopyFrom(estimate)
                    if max(step_peak(estimate), estimate.validation_peak_bytes) <= self.device_room:
                        break
                yield plan

    def _offloads(self, is_sharded: bool) -> dict[int, Estimate]:
        """The sizes for each number of offloaded blocks that the spec and the host's memory allow."""
        model, most = self.spec.model, len(self.counts.block_weights)
        if model.offload and model.HasField("offloaded_blocks"):
            blocks = min(model.offloaded_blocks, most)
            return {blocks: fixed_sizes(self.spec, self.counts, is_sharded, blocks)}
        choices = (0, *(range(OFFLOAD_BUFFERS + 1, most + 1) if model.offload else ()))
        sizes = {blocks: fixed_sizes(self.spec, self.counts, is_sharded, blocks) for blocks in choices}
        return {blocks: each for blocks, each in sizes.items() if pinned_bytes(each.offloaded_bytes) <= self.host_room}

    def _recomputations(self) -> Iterator[str]:
        if self.spec.gradient_checkpointing != "auto":
            yield self.spec.gradient_checkpointing
            return
        yield "never"
        yield from map(str, range(1, self.counts.blocks()))
        yield "always"

    def _step_seconds(self, plan: DryRun, timing: Timing) -> float:
        estimate, share = plan.estimate, samples_per_process(self.spec)
        microbatches, rest = divmod(share, plan.microbatch_size)

        def of_microbatch(samples: int) -> float:
            passes = self.counts.work(recomputed_blocks(plan.gradient_checkpointing), samples) if samples else ()
            return sum(timing.of_pass(work, estimate.offloaded_bytes // self.counts.experts) for work in passes)

        update = timing.of_bytes(4 * estimate.gradients_bytes + 2 * estimate.optimizer_bytes)
        return microbatches * of_microbatch(plan.microbatch_size) + of_microbatch(rest) + update
