"""Stacks samples into microbatches: the tensors of one forward and backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.buckets import Size, crop_of
from tunerd_trainer.core.choices import METHOD_ROLES
from tunerd_trainer.data.samples import View
from tunerd_trainer.hardware.placement import PRECISIONS, Placement
from tunerd_trainer.models.family import DenoiserInput, Family, Text
from tunerd_trainer.models.objectives import Example


@dataclass(frozen=True)
class Microbatch:
    """Samples whose tensors all have the same shapes."""

    bucket: Size
    inputs: DenoiserInput
    targets: Tensor
    weights: Tensor  # Each sample's weight in the step's loss.
    huber_delta: float = 0  # 0 means squared error.

    def map(self, change: Callable[[Tensor], Tensor]) -> "Microbatch":
        return replace(self, inputs=self.inputs.map(change), targets=change(self.targets), weights=change(self.weights))

    def split(self, size: int) -> list["Microbatch"]:
        return [self.map(itemgetter(slice(start, start + size))) for start in range(0, len(self.targets), size)]

    def to(self, placement: Placement) -> "Microbatch":
        moved = self.map(lambda tensor: tensor.to(placement.device, non_blocking=True))
        return replace(moved, inputs=replace(moved.inputs, latents=moved.inputs.latents.to(placement.compute)))


@dataclass(frozen=True)
class Slot:
    """One sample of a batch, encoded and with noise added."""

    view: View
    text: Text
    example: Example
    paired: dict[str, Tensor]
    weight: float = 1  # Multiplies `example.weight`.

    @property
    def shape_signature(self) -> tuple[object, ...]:
        return self.view.sample.bucket, *sorted((name, each.shape) for name, each in (self.text | self.paired).items())


def microbatches_of(slots: Sequence[Slot], size: int, placement: Placement, huber_delta: float = 0) -> list[Microbatch]:
    alike: dict[object, list[Slot]] = {}
    for slot in slots:
        alike.setdefault(slot.shape_signature, []).append(slot)
    return [part for group in alike.values() for part in _pinned(_stack(group, huber_delta), placement).split(size)]


def example_microbatch(family: Family, spec: RunSpec, bucket: Size, samples: int) -> Microbatch:
    """Returns zeros with the shapes and dtypes of a real microbatch."""
    roles, dtype = METHOD_ROLES.get(spec.method, ()), PRECISIONS[spec.precision][0]
    inputs = family.example_inputs(bucket, samples, roles, dtype)
    return Microbatch(bucket, inputs, torch.zeros_like(inputs.latents), torch.ones(samples))


def _stack(slots: Sequence[Slot], huber_delta: float) -> Microbatch:
    inputs = DenoiserInput(
        latents=torch.from_numpy(np.stack([slot.example.noisy for slot in slots])),
        timesteps=torch.tensor([slot.example.timestep for slot in slots], dtype=torch.float32),
        text={name: torch.cat([slot.text[name] for slot in slots]) for name in slots[0].text},
        framing=torch.tensor([_framing(slot.view) for slot in slots], dtype=torch.float32),
        paired={role: torch.stack([slot.paired[role] for slot in slots]) for role in slots[0].paired},
    )
    targets = torch.from_numpy(np.stack([slot.example.target for slot in slots]))
    weights = torch.tensor([slot.weight * slot.example.weight for slot in slots], dtype=torch.float32)
    return Microbatch(slots[0].view.sample.bucket, inputs, targets, weights, huber_delta)


def _pinned(microbatch: Microbatch, placement: Placement) -> Microbatch:
    """A copy to the device is asynchronous only from pinned memory."""
    if placement.device.type != "cuda":
        return microbatch
    with torch.cuda.device(placement.device):  # The current device is per thread.
        return microbatch.map(Tensor.pin_memory)


def _framing(view: View) -> tuple[int, ...]:
    source, bucket = view.sample.source, view.sample.bucket
    _, left, top = crop_of(source, bucket, view.place)
    return (source.height, source.width, top, left, bucket.height, bucket.width)
