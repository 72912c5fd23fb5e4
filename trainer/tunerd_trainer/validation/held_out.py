"""The loss on images that are never trained on. Its noise and timesteps are fixed, so it compares from step to step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from tunerd_proto.v1.spec_pb2 import ObjectiveSpec
from tunerd_trainer.data.batches import Slot, microbatches_of
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.randomness import Purpose, generator
from tunerd_trainer.data.samples import View
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.training.passes import weighted_loss

# The middles of four equally likely bands of the objective's timesteps.
QUANTILES = (0.125, 0.375, 0.625, 0.875)


def held_out_loss(context: RunContext, denoiser: nn.Module) -> float | None:
    return mean_loss(context, denoiser, context.held_out())


@torch.no_grad()
def mean_loss(context: RunContext, denoiser: nn.Module, views: Sequence[View]) -> float | None:
    family, placement = context.model.family, context.placement
    trained = context.spec.objective  # Without its weights and biases, so that recipes compare.
    objective = family.objective(
        ObjectiveSpec(prediction=trained.prediction, zero_terminal_snr=trained.zero_terminal_snr)
    )
    total = torch.zeros((), device=placement.device)
    for index in context.reporter.track("held-out loss", range(len(views))):
        view, slots = views[index], []
        entry, text = read_entry(context.cache.latent(view)), read_entry(context.cache.text(view.caption))
        clean, conditioning = entry["mean"].numpy(), entry.get("conditioning")
        for band, quantile in enumerate(QUANTILES):
            # Not the run's seed, so that the losses of different runs compare too.
            noise = generator(0, Purpose.HELD_OUT, index, band).standard_normal(clean.shape, np.float32)
            slots.append(Slot(view, text, objective.corrupt(clean, noise, quantile), conditioning=conditioning))
        for microbatch in microbatches_of(slots, context.spec.microbatch_size, placement):
            total += weighted_loss(denoiser, family.denoise, microbatch, placement)
    return total.item() / (len(views) * len(QUANTILES)) if views else None
