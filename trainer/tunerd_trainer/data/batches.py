"""Builds each step's microbatches, one step ahead of the device."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np

from tunerd_proto.dataset_files import CONTROL
from tunerd_proto.internal import Change
from tunerd_proto.v1 import DatasetRevision, DatasetSpec, RunSpec
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.data.encoder import Encoder
from tunerd_trainer.data.microbatches import EncodedImages, Microbatch, Slot, microbatches_of
from tunerd_trainer.data.plan import Plan
from tunerd_trainer.data.samples import MASK_ROLES, View
from tunerd_trainer.data.tags import with_varied_tags
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import Family
from tunerd_trainer.models.objectives import with_offset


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
        self._ahead: dict[tuple[int, int], Future[Callable[[], list[Microbatch]]]] = {}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def prefetch(self, step: int, change: Change) -> None:
        """Starts building the batch that the next `get` will probably ask for. A wrong guess only wastes the work."""
        self._ahead = {(step, change.revision.number): self._thread.submit(self._build, step, change)}

    def get(self, step: int, change: Change) -> list[Microbatch]:
        if (step, change.revision.number) not in self._ahead:
            self.prefetch(step, change)
        return self._ahead.pop((step, change.revision.number)).result()()

    def _build(self, step: int, change: Change) -> Callable[[], list[Microbatch]]:
        """Returns the rest of the work, of which there is some only if the captions must be encoded on the device."""
        if not self._plan or self._plan[0] != change.revision.number:
            self._plan = (change.revision.number, self._plan_of(change.revision))
        views, datasets = self._plan[1].batch(step - change.step), change.revision.datasets
        # A rank with no sample runs a pass of weight 0, to join the collectives.
        slots = [
            self._slot(views[each], datasets[views[each].sample.dataset], step, each) for each in self._slots or [0]
        ]
        finish = cache(partial(self._microbatches, slots))
        if not self._encoder.is_live:
            finish()
        return finish

    def _slot(self, view: View, dataset: DatasetSpec, step: int, slot: int) -> Slot:
        """The slot's view has the caption to train on, which is not yet encoded."""
        spec, images = self._spec, encoded_images(self._encoder, view, dataset.unmasked_weight)
        random = partial(generator, spec.seed, major=step, minor=slot)
        clean = images.mean + images.std * random(Purpose.LATENT).standard_normal(images.mean.shape, np.float32)
        noise = random(Purpose.NOISE).standard_normal(images.mean.shape, np.float32)
        if spec.objective.noise_offset:
            noise = with_offset(noise, spec.objective, random(Purpose.NOISE_OFFSET))
        example = self._objective.add_noise(clean, noise, random(Purpose.TIME).random())
        is_dropped = random(Purpose.CAPTION_DROPOUT).random() < spec.caption_dropout
        caption = "" if is_dropped else with_varied_tags(view.caption, dataset, random(Purpose.TAGS))
        weight = (dataset.prior_preservation or 1) / spec.batch_size if self._slots else 0
        return Slot(view._replace(caption=caption), {}, example, images, weight, dataset.prior_target == "base")

    def _microbatches(self, slots: Sequence[Slot]) -> list[Microbatch]:
        spec, encode = self._spec, cache(self._encoder.caption)
        slots = [replace(slot, text=encode(slot.view.caption, slot.view.references())) for slot in slots]
        huber_delta = spec.objective.huber_delta if spec.objective.loss == "huber" else 0
        return microbatches_of(slots, spec.microbatch_size, self._facts, self._placement, huber_delta)


def encoded_images(encoder: Encoder, view: View, unmasked_weight: float = 0) -> EncodedImages:
    target, *others = view.crops()
    latents = encoder.image(target)
    paired = {crop.asset.role: encoder.image(crop)["pixels"] for crop in others if crop.asset.role == CONTROL}
    paired |= {name: tensor for name, tensor in latents.items() if name not in ("mean", "std")}
    references = tuple(encoder.image(crop)["mean"] for crop in view.references())
    masks = (encoder.image(crop)["mask"].clamp(min=unmasked_weight) for crop in others if crop.asset.role in MASK_ROLES)
    return EncodedImages(latents["mean"].numpy(), latents["std"].numpy(), paired, references, next(masks, None))
