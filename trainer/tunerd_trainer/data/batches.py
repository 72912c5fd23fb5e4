"""Builds each step's microbatches from the cache, one step ahead of the device."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from tunerd_proto.internal.job_pb2 import Change
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.buckets import Size, crop_of
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.plan import Plan
from tunerd_trainer.data.randomness import Purpose, generator
from tunerd_trainer.data.samples import View
from tunerd_trainer.families.interface import DenoiserInput, Text
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.training.objectives import Example
from tunerd_trainer.training.placement import Placement


@dataclass(frozen=True)
class Microbatch:
    """Samples of one bucket."""

    bucket: Size
    inputs: DenoiserInput
    targets: Tensor
    weight: float = 1  # Of each sample's loss in the step's.

    def split(self, size: int) -> list["Microbatch"]:
        def part(rows: slice) -> Microbatch:
            inputs, text = self.inputs, {name: tensor[rows] for name, tensor in self.inputs.text.items()}
            return Microbatch(
                self.bucket,
                DenoiserInput(inputs.latents[rows], inputs.timesteps[rows], text, inputs.framing[rows]),
                self.targets[rows],
                self.weight,
            )

        return [part(slice(start, start + size)) for start in range(0, len(self.targets), size)]

    def to(self, placement: Placement) -> "Microbatch":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(placement.device, non_blocking=True)

        inputs = DenoiserInput(
            latents=move(self.inputs.latents).to(placement.compute),
            timesteps=move(self.inputs.timesteps),
            text={name: move(tensor) for name, tensor in self.inputs.text.items()},
            framing=move(self.inputs.framing),
        )
        return Microbatch(self.bucket, inputs, move(self.targets), self.weight)


@dataclass(frozen=True)
class Slot:
    view: View
    text: Text
    example: Example


class BatchLoader:
    """Gives this process its share of the slots."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._objective = context.model.family.objective(context.model.layout.scheduler)
        self._plan: tuple[int, Plan] | None = None
        self._thread = ThreadPoolExecutor(1, "batches")
        self._ahead: dict[tuple[int, int], Future[list[Microbatch]]] = {}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def prefetch(self, step: int, change: Change) -> None:
        """A guess at the next `get`. A wrong one costs only the work."""
        self._ahead = {(step, change.revision.number): self._thread.submit(self._build, step, change)}

    def get(self, step: int, change: Change) -> list[Microbatch]:
        if (step, change.revision.number) not in self._ahead:
            self.prefetch(step, change)
        return self._ahead.pop((step, change.revision.number)).result()

    def _build(self, step: int, change: Change) -> list[Microbatch]:
        spec, entries = self._context.spec, self._context.cache
        read_text = cache(lambda caption: read_entry(entries.text(caption)))
        if not self._plan or self._plan[0] != change.revision.number:
            self._plan = (change.revision.number, self._context.plan(change.revision))
        slots = []
        views, own = self._plan[1].batch(step - change.step), self._context.ranks.share_of(spec.batch_size)
        for slot in own or [0]:  # A process with no sample takes a pass that weighs nothing, to keep in step.
            view = views[slot]
            draw = partial(generator, spec.seed, major=step, minor=slot)
            dropped = draw(Purpose.CAPTION_DROPOUT).random() < spec.caption_dropout
            posterior = read_entry(entries.latent(view))
            mean, std = posterior["mean"].numpy(), posterior["std"].numpy()
            clean = mean + std * draw(Purpose.LATENT).standard_normal(mean.shape, np.float32)
            noise = draw(Purpose.NOISE).standard_normal(mean.shape, np.float32)
            example = self._objective.corrupt(clean, noise, draw(Purpose.TIME).random())
            slots.append(Slot(view, read_text("" if dropped else view.caption), example))
        return microbatches_of(slots, spec.microbatch_size, self._context.placement, bool(own) / spec.batch_size)


def microbatches_of(slots: Sequence[Slot], size: int, placement: Placement, weight: float = 1) -> list[Microbatch]:
    by_bucket: dict[Size, list[Slot]] = {}
    for slot in slots:
        by_bucket.setdefault(slot.view.sample.bucket, []).append(slot)
    return [part for group in by_bucket.values() for part in _stack(group, placement, weight).split(size)]


def blank_microbatch(model: BaseModel, placement: Placement, bucket: Size, samples: int) -> Microbatch:
    """Zeros, in the shapes and dtypes of a real one."""
    layout, text_shapes = model.layout, model.family.text_shapes(model.layout)
    channels, factor = layout.configs["vae"]["latent_channels"], layout.vae_factor
    shape = (samples, channels, bucket.height // factor, bucket.width // factor)
    text = {name: torch.zeros(samples, *each, dtype=placement.compute) for name, each in text_shapes.items()}
    inputs = DenoiserInput(torch.zeros(shape), torch.zeros(samples), text, torch.zeros(samples, 6))
    return Microbatch(bucket, inputs, torch.zeros(shape))


def _stack(slots: Sequence[Slot], placement: Placement, weight: float) -> Microbatch:
    def pin(tensor: Tensor) -> Tensor:
        """Only from pinned memory does a copy to the device leave the host free."""
        if placement.device.type != "cuda":
            return tensor
        with torch.cuda.device(placement.device):  # The current device is per thread.
            return tensor.pin_memory()

    inputs = DenoiserInput(
        latents=pin(torch.from_numpy(np.stack([slot.example.noisy for slot in slots]))),
        timesteps=pin(torch.tensor([slot.example.timestep for slot in slots], dtype=torch.float32)),
        text={name: pin(torch.cat([slot.text[name] for slot in slots])) for name in slots[0].text},
        framing=pin(torch.tensor([_framing(slot.view) for slot in slots], dtype=torch.float32)),
    )
    targets = pin(torch.from_numpy(np.stack([slot.example.target for slot in slots])))
    return Microbatch(slots[0].view.sample.bucket, inputs, targets, weight)


def _framing(view: View) -> tuple[int, ...]:
    source, bucket = view.sample.source, view.sample.bucket
    _, left, top = crop_of(source, bucket, view.crop)
    return (source.height, source.width, top, left, bucket.height, bucket.width)
