"""Facts about optimizers and quantizations, for defaults, rules and estimates. Does not import torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tunerd_proto.v1 import ModelSpec, RunSpec

Block = TypeVar("Block")

ALL_BLOCKS = 10_000
ADAPTERS, TRACKERS = ("lora", "dora", "lokr"), ("tensorboard", "wandb")
VIDEO_LIBRARIES = ("av", "ftfy")  # The `video` extra. Wan's pipelines clean each caption with ftfy.
# These methods train whole layers, so their default learning rate is lower.
WHOLE_LAYER_METHODS = ("full", "controlnet")
PIPELINE_METHODS = ("full", "bitfit")  # Their export is a whole pipeline.
METHOD_ROLES = {"controlnet": ("control",)}  # The roles that each sample must have beside its target.
# Of a device's memory. The rest is left for the CUDA context, library workspaces and the allocator's gaps.
COMFORTABLE_SHARE = 0.85
PINNED_SLAB_BYTES = 2**30
OFFLOAD_BUFFERS = 2  # On the device, each of the size of the largest offloaded block.

StateBytes = Callable[[Sequence[int], int], float]  # Optimizer state size, from a weight's shape and bytes per element.


def _copies(fp32: int, bf16: int = 0) -> StateBytes:
    return lambda shape, width: math.prod(shape) * width * (fp32 if width == 4 else bf16)


def _two_moments_of(bits: int, block: int) -> StateBytes:
    """Quantized moments, with an fp32 scale per block. Small weights keep unquantized moments."""
    return lambda shape, width: 2 * math.prod(shape) * (bits / 8 + 4 / block if math.prod(shape) >= 4096 else width)


def _factored(shape: Sequence[int], width: int) -> float:
    return width * (math.prod(shape[:-2]) * sum(shape[-2:]))


@dataclass(frozen=True)
class OptimizerFacts:
    library: str
    state_bytes: StateBytes
    updates_bf16_weights: bool = False  # By Kahan summation or stochastic rounding.
    betas: tuple[float, ...] = (0.9, 0.999)
    adapter_rate: float = 1e-4
    full_rate: float = 1e-5
    works_on_shards: bool = False  # Each element's update and state depend only on that element.
    has_group_rates: bool = True  # Groups of weights may have different learning rates.
    averages_weights: bool = False  # Its result is an average, and not the weights at which it trains.


OPTIMIZERS = {
    "adamw": OptimizerFacts("torch", _copies(2), works_on_shards=True),
    # A second moment in bf16 cannot decay by as little as 0.001.
    "adamw-bf16": OptimizerFacts("torch-optimi", _copies(2, 3), True, betas=(0.9, 0.99), works_on_shards=True),
    "adamw8bit-torchao": OptimizerFacts("torchao", _two_moments_of(8, 256), True),
    "adamw4bit-torchao": OptimizerFacts("torchao", _two_moments_of(4, 128), True),
    "adamw8bit-bnb": OptimizerFacts("bitsandbytes", _two_moments_of(8, 256)),
    "lion": OptimizerFacts(
        "torch-optimi", _copies(1, 2), True, betas=(0.9, 0.99), adapter_rate=2e-5, full_rate=2e-6, works_on_shards=True
    ),
    "adafactor": OptimizerFacts("torch", _factored, betas=()),
    "prodigy": OptimizerFacts("prodigyopt", _copies(4), adapter_rate=1, full_rate=1, has_group_rates=False),
    # Twice AdamW's rates, since the average of a steady path goes half as far as its end.
    "adamw-schedule-free": OptimizerFacts(
        "torch", _copies(2), adapter_rate=2e-4, full_rate=2e-5, works_on_shards=True, averages_weights=True
    ),
}


def default_rate(optimizer: str, method: str) -> float:
    facts = OPTIMIZERS.get(optimizer, OPTIMIZERS["adamw"])
    return facts.full_rate if method in WHOLE_LAYER_METHODS else facts.adapter_rate


def rate_overrides(rate: float, min_rate: float) -> list[str]:
    """The overrides that set this peak learning rate, and reset `min_learning_rate` if it would exceed the peak."""
    return [f"optimizer.learning_rate={rate:g}", *([] if min_rate <= rate else ["optimizer.min_learning_rate=0"])]


@dataclass(frozen=True)
class QuantizationFacts:
    library: str
    bits: float  # Per parameter, including scales.
    # The bytes that unpacking moves for each weight in eager mode. 0 if the layers multiply in 8 bits instead.
    unpacking_bytes: float = 0


QUANTIZATIONS = {
    "int8-quanto": QuantizationFacts("optimum-quanto", 8, 3),
    "int4-quanto": QuantizationFacts("optimum-quanto", 4.5, 10.5),
    "fp8-quanto": QuantizationFacts("optimum-quanto", 8, 7),
    "int8-torchao": QuantizationFacts("torchao", 8, 11),
    "fp8-torchao": QuantizationFacts("torchao", 8, 19),
    "nf4-bnb": QuantizationFacts("bitsandbytes", 4.5, 2.6),
    "int8-w8a8": QuantizationFacts("torch", 8),
    "fp8-w8a8": QuantizationFacts("torch", 8),
}
WEIGHT_ONLY = tuple(name for name, facts in QUANTIZATIONS.items() if facts.unpacking_bytes)


@dataclass(frozen=True)
class Weights:
    """A model's parameter counts."""

    quantizable: int
    other: int

    def bytes(self, width: int, quantization: str = "none") -> int:
        packed = QUANTIZATIONS[quantization].bits / 8 if quantization in QUANTIZATIONS else width
        return int(self.quantizable * packed + self.other * width)


@dataclass(frozen=True)
class TextEncoders:
    """The numbers of values that are on the device while a caption is encoded."""

    weights: Weights
    activations: int = 0
    largest_layer: int = 0  # Quantizing or unpacking it takes two copies in fp32.

    def bytes(self, width: int, quantization: str = "none") -> int:
        unpacked = 2 * 4 * self.largest_layer if quantization in QUANTIZATIONS else 0
        return self.weights.bytes(width, quantization) + self.activations * width + unpacked


def pinned_bytes(offloaded: int) -> int:
    """The most host memory that offloaded weights take, with the unused ends of their slabs."""
    return int(1.1 * offloaded) + min(offloaded, PINNED_SLAB_BYTES)


def compute_width(spec: RunSpec) -> int:
    return 4 if spec.precision == "fp32" else 2


def offloaded_blocks(spec: ModelSpec) -> int:
    """Until the memory plan has chosen a number, `offload` means all blocks."""
    if not spec.offload:
        return 0
    return spec.offloaded_blocks if spec.HasField("offloaded_blocks") else ALL_BLOCKS


def spread_evenly(blocks: Sequence[Block], count: int) -> list[Block]:
    """The blocks to offload. Those in between compute while the next one is copied."""
    count = min(count, len(blocks))
    return [blocks[index * len(blocks) // count] for index in range(count)]


def recomputed_blocks(gradient_checkpointing: str) -> int:
    if gradient_checkpointing.isdigit():
        return int(gradient_checkpointing)
    return ALL_BLOCKS if gradient_checkpointing == "always" else 0
