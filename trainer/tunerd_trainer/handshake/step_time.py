"""Predicts a step's time from the work that the dry run counted. Does not import torch."""

from dataclasses import astuple, dataclass, replace

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.choices import QUANTIZATIONS, WEIGHT_ONLY, compute_width
from tunerd_trainer.hardware.rates import Rates

# The share of its peak rates that a device reaches, and the host's time to launch a kernel from Python.
EFFICIENCY, SECONDS_PER_KERNEL = 0.62, 20e-6
FUSED_SHARE = 0.4  # Of the elementwise bytes and of the kernels, what compiling leaves.
# An 8-bit product's extra traffic for each element of its input and output, to rotate, quantize and scale them.
EAGER_8_BIT_BYTES, COMPILED_8_BIT_BYTES = 30, 7
OVERLAP_COST = 0.05  # Of a copy's time, what it takes from the kernels that run beside it.


@dataclass(frozen=True)
class Work:
    """A forward or a backward pass. "Frozen" stands for the products with the layers that could be quantized."""

    frozen_flops: float = 0
    other_flops: float = 0
    elementwise_bytes: float = 0
    frozen_activations: float = 0  # The elements of those products' inputs and outputs.
    # These do not grow with the microbatch.
    frozen_weights: float = 0
    kernels: float = 0

    def plus(self, other: "Work", share: float = 1) -> "Work":
        return Work(*(mine + share * theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def for_samples(self, share: float) -> "Work":
        return replace(Work().plus(self, share), frozen_weights=self.frozen_weights, kernels=self.kernels)


@dataclass(frozen=True)
class Timing:
    spec: RunSpec
    rates: Rates
    quantization: str
    is_compiled: bool

    def of_pass(self, work: Work, offloaded_bytes: int) -> float:
        """The device, the host that feeds it and the copies work side by side, so the slowest sets the time."""
        unfused = FUSED_SHARE if self.is_compiled else 1
        products = work.frozen_flops / self._frozen_rate() + work.other_flops / self._rate()
        device = products / 1e12 / EFFICIENCY + self.of_bytes(unfused * work.elementwise_bytes + self._packing(work))
        copies = offloaded_bytes / self.rates.from_host / 1e9
        return max(device, unfused * work.kernels * SECONDS_PER_KERNEL, copies) + OVERLAP_COST * copies

    def of_bytes(self, moved: float) -> float:
        return moved / self.rates.memory / 1e9 / EFFICIENCY

    def _rate(self) -> float:
        if self.spec.precision != "fp32":
            return self.rates.half
        return self.rates.half / 2 if self.spec.tf32 else self.rates.fp32

    def _frozen_rate(self) -> float:
        return {"int8-w8a8": self.rates.int8, "fp8-w8a8": 2 * self.rates.half}.get(self.quantization, self._rate())

    def _packing(self, work: Work) -> float:
        """The bytes that the frozen products move beyond their inputs and outputs."""
        width = compute_width(self.spec)
        if self.quantization not in QUANTIZATIONS:
            return work.frozen_weights * width
        facts = QUANTIZATIONS[self.quantization]
        if self.quantization in WEIGHT_ONLY:
            unpacking = facts.bits / 8 + width if self.is_compiled else facts.unpacking_bytes
            return work.frozen_weights * (width + unpacking)
        per_activation = COMPILED_8_BIT_BYTES if self.is_compiled else EAGER_8_BIT_BYTES
        return 2 * work.frozen_weights + per_activation * work.frozen_activations
