"""The loss on images that are never trained on. Its noise and timesteps are fixed, so it compares from step to step."""

from collections.abc import Iterable

import numpy as np
import torch

from tunerd_proto.v1.spec_pb2 import ObjectiveSpec, RunSpec
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.data.batches import encoded_images
from tunerd_trainer.data.encoder import Encoder
from tunerd_trainer.data.microbatches import Slot, microbatches_of
from tunerd_trainer.data.samples import View
from tunerd_trainer.engine.passes import weighted_loss
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import Family
from tunerd_trainer.models.modules import Modules

# The middles of four equally likely bands of the objective's timesteps.
QUANTILES = (0.125, 0.375, 0.625, 0.875)


@torch.no_grad()
def mean_loss(
    modules: Modules, family: Family, encoder: Encoder, views: Iterable[View], spec: RunSpec, placement: Placement
) -> float | None:
    """None if there are no views."""
    trained = spec.objective  # Its loss weights and timestep biases are left out, so that runs can be compared.
    objective = family.objective(
        ObjectiveSpec(prediction=trained.prediction, zero_terminal_snr=trained.zero_terminal_snr)
    )
    total, count = torch.zeros((), device=placement.device), 0
    for index, view in enumerate(views):
        (clean, _, paired), text, slots = encoded_images(encoder, view), encoder.caption(view.caption), []
        for band, quantile in enumerate(QUANTILES):
            # Not the run's seed, for the same reason.
            noise = generator(0, Purpose.HELD_OUT, index, band).standard_normal(clean.shape, np.float32)
            slots.append(Slot(view, text, objective.add_noise(clean, noise, quantile), paired))
        for microbatch in microbatches_of(slots, spec.microbatch_size, placement):
            total += weighted_loss(modules, family.denoise, microbatch, placement)
        count += len(slots)
    return total.item() / count if count else None
