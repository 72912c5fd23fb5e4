"""Stacks samples into microbatches: the tensors of one forward and backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.buckets import Shape, Size, crop_of
from tunerd_trainer.core.choices import METHOD_ROLES
from tunerd_trainer.data.samples import View
from tunerd_trainer.hardware.placement import PRECISIONS, Placement
from tunerd_trainer.models.family import DenoiserInput, Family, Text, text_length
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.objectives import Array, Example


@dataclass(frozen=True)
class Microbatch:
    """Samples whose images all have the same shapes."""

    bucket: Shape
    inputs: DenoiserInput
    targets: Tensor
    weights: Tensor  # Each sample's weight in the step's loss.
    huber_delta: float = 0  # 0 means squared error.
    masks: Tensor | None = None  # Each latent pixel's weight in its sample's loss: (batch, 1, height, width).
    targets_base: bool = False  # The base model's prediction takes the place of `targets`.

    def map(self, change: Callable[[Tensor], Tensor]) -> "Microbatch":
        masks = None if self.masks is None else change(self.masks)
        inputs, targets, weights = self.inputs.map(change), change(self.targets), change(self.weights)
        return replace(self, inputs=inputs, targets=targets, weights=weights, masks=masks)

    def split(self, size: int) -> list["Microbatch"]:
        parts = (slice(start, start + size) for start in range(0, len(self.targets), size))
        return [replace(self.map(itemgetter(rows)), inputs=self.inputs.rows(rows)) for rows in parts]

    def to(self, placement: Placement) -> "Microbatch":
        moved = self.map(lambda tensor: tensor.to(placement.device, non_blocking=True))
        latents, *references = (each.to(placement.compute) for each in (moved.inputs.latents, *moved.inputs.references))
        return replace(moved, inputs=replace(moved.inputs, latents=latents, references=tuple(references)))


@dataclass(frozen=True)
class EncodedImages:
    """All the images of one sample."""

    mean: Array  # Of the target's latents.
    std: Array
    paired: dict[str, Tensor]  # A control image's pixels, or a clip's conditions.
    references: tuple[Tensor, ...]  # As in the pipelines, these latents are the mean, not a sample.
    mask: Tensor | None


@dataclass(frozen=True)
class Slot:
    """One sample of a batch, encoded and with noise added."""

    view: View
    text: Text
    example: Example
    images: EncodedImages
    weight: float = 1  # Multiplies `example.weight`.
    targets_base: bool = False

    def shape_signature(self, facts: FamilyFacts) -> tuple[object, ...]:
        references = tuple(each.shape for each in self.images.references)
        text = facts.text_length_class(text_length(self.text))
        return self.view.sample.shape, text, references, self.targets_base, self.example.expert


def microbatches_of(
    slots: Sequence[Slot], size: int, facts: FamilyFacts, placement: Placement, huber_delta: float = 0
) -> list[Microbatch]:
    alike: dict[object, list[Slot]] = {}
    for slot in slots:
        alike.setdefault(slot.shape_signature(facts), []).append(slot)
    return [part for group in alike.values() for part in _pinned(_stack(group, huber_delta), placement).split(size)]


def example_microbatch(
    family: Family, spec: RunSpec, bucket: Shape, samples: int, references: list[Size] | None = None
) -> Microbatch:
    """Returns zeros with the shapes and dtypes of a real microbatch. By default, it has the largest references."""
    references = references or family.layout.largest_references(spec)
    roles, dtype = METHOD_ROLES.get(spec.method, ()), PRECISIONS[spec.precision][0]
    inputs = family.example_inputs(bucket, samples, roles, references, dtype)
    return Microbatch(bucket, inputs, torch.zeros_like(inputs.latents), torch.ones(samples))


def _stack(slots: Sequence[Slot], huber_delta: float) -> Microbatch:
    inputs = DenoiserInput(
        latents=torch.from_numpy(np.stack([slot.example.noisy for slot in slots])),
        timesteps=torch.tensor([slot.example.timestep for slot in slots], dtype=torch.float32),
        text={name: pad_sequence([slot.text[name][0] for slot in slots], batch_first=True) for name in slots[0].text},
        framing=torch.tensor([_framing(slot.view) for slot in slots], dtype=torch.float32),
        paired={role: torch.stack([slot.images.paired[role] for slot in slots]) for role in slots[0].images.paired},
        references=tuple(map(torch.stack, zip(*(slot.images.references for slot in slots), strict=True))),
        text_lengths=tuple(text_length(slot.text) for slot in slots),
        expert=slots[0].example.expert,
    )
    targets = torch.from_numpy(np.stack([slot.example.target for slot in slots]))
    weights = torch.tensor([slot.weight * slot.example.weight for slot in slots], dtype=torch.float32)
    return Microbatch(
        slots[0].view.sample.shape, inputs, targets, weights, huber_delta, _masks(slots), slots[0].targets_base
    )


def _masks(slots: Sequence[Slot]) -> Tensor | None:
    masks = [slot.images.mask for slot in slots]
    if (any_mask := next((mask for mask in masks if mask is not None), None)) is None:
        return None
    stacked = torch.stack([torch.ones_like(any_mask) if mask is None else mask for mask in masks])
    return stacked[:, :, None] if slots[0].example.target.ndim == 4 else stacked  # A clip's frames share its mask.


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
