"""Builds each step's microbatches, one step ahead of the device."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import numpy as np
from torch import Tensor

from tunerd_proto.dataset_files import REFERENCE
from tunerd_proto.internal import Change
from tunerd_proto.v1 import DatasetRevision, RunSpec
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.data.encoder import Encoder
from tunerd_trainer.data.microbatches import Microbatch, Slot, microbatches_of
from tunerd_trainer.data.plan import Plan
from tunerd_trainer.data.samples import View
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import Family
from tunerd_trainer.models.objectives import Array, with_offset


class BatchLoader:
    def __init__(
        self,
        spec: RunSpec,
        family: Family,
        encoder: Encoder,
        plan_of: Callable[[DatasetRevision], Plan],
        slots: range,
        placement: Placement,
    ) -> None:
        """`slots` are the positions in each batch that this rank trains on."""
        self._spec, self._encoder, self._plan_of = spec, encoder, plan_of
        self._objective, self._facts = family.objective(spec.objective), family.layout.family
        self._slots, self._placement = slots, placement
        self._plan: tuple[int, Plan] | None = None
        self._thread = ThreadPoolExecutor(1, "batches")
        self._ahead: dict[tuple[int, int], Future[list[Microbatch]]] = {}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def prefetch(self, step: int, change: Change) -> None:
        """Starts building the batch that the next `get` will probably ask for. A wrong guess only wastes the work."""
        self._ahead = {(step, change.revision.number): self._thread.submit(self._build, step, change)}

    def get(self, step: int, change: Change) -> list[Microbatch]:
        if (step, change.revision.number) not in self._ahead:
            self.prefetch(step, change)
        return self._ahead.pop((step, change.revision.number)).result()

    def _build(self, step: int, change: Change) -> list[Microbatch]:
        spec, encode_caption = self._spec, cache(self._encoder.caption)
        if not self._plan or self._plan[0] != change.revision.number:
            self._plan = (change.revision.number, self._plan_of(change.revision))
        views, slots = self._plan[1].batch(step - change.step), []
        for slot in self._slots or [0]:  # A rank with no sample runs a pass of weight 0, to join the collectives.
            view, random = views[slot], partial(generator, spec.seed, major=step, minor=slot)
            mean, std, paired, references = encoded_images(self._encoder, view)
            clean = mean + std * random(Purpose.LATENT).standard_normal(mean.shape, np.float32)
            noise = random(Purpose.NOISE).standard_normal(mean.shape, np.float32)
            if spec.objective.noise_offset:
                noise = with_offset(noise, spec.objective, random(Purpose.NOISE_OFFSET))
            example = self._objective.add_noise(clean, noise, random(Purpose.TIME).random())
            caption = "" if random(Purpose.CAPTION_DROPOUT).random() < spec.caption_dropout else view.caption
            weight = (change.revision.datasets[view.sample.dataset].prior_preservation or 1) / spec.batch_size
            text = encode_caption(caption, view.references())
            slots.append(Slot(view, text, example, paired, references, weight if self._slots else 0))
        huber_delta = spec.objective.huber_delta if spec.objective.loss == "huber" else 0
        return microbatches_of(slots, spec.microbatch_size, self._facts, self._placement, huber_delta)


def encoded_images(encoder: Encoder, view: View) -> tuple[Array, Array, dict[str, Tensor], tuple[Tensor, ...]]:
    """The mean and standard deviation of the target's latents, a control image's pixels, and the references' latents.

    As in the pipelines, a reference's latents are the mean, not a sample.
    """
    target, *others = view.crops()
    latents = encoder.image(target)
    paired = {crop.asset.role: encoder.image(crop)["pixels"] for crop in others if crop.asset.role != REFERENCE}
    references = tuple(encoder.image(crop)["mean"] for crop in view.references())
    return latents["mean"].numpy(), latents["std"].numpy(), paired, references
