"""One optimizer step."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from tunerd_proto.v1.run_pb2 import StepReport
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.batches import Microbatch
from tunerd_trainer.data.buckets import Size
from tunerd_trainer.data.randomness import Purpose, generator
from tunerd_trainer.families.interface import DenoiserInput
from tunerd_trainer.machine import is_out_of_memory
from tunerd_trainer.training.denoiser import load_denoiser
from tunerd_trainer.training.methods import METHODS
from tunerd_trainer.training.optimizers import build_optimizer, set_learning_rate
from tunerd_trainer.training.placement import Placement

Denoise = Callable[[nn.Module, DenoiserInput], Tensor]


class DoesNotFitError(Exception):
    def __init__(self, bucket: Size, samples: int) -> None:
        super().__init__(f"{samples} samples of {bucket} do not fit in memory")
        self.bucket, self.samples = bucket, samples


class Learner:
    """The denoiser with its optimizer: all the state that training changes."""

    def __init__(self, denoiser: Any, denoise: Denoise, spec: RunSpec, placement: Placement) -> None:
        self.denoiser, self._denoise, self._spec, self._placement = denoiser, denoise, spec, placement
        if spec.gradient_checkpointing == "always":
            denoiser.enable_gradient_checkpointing()
        self.weights = METHODS[spec.method].weights(denoiser)
        self.parameters = {name: weight for name, weight in denoiser.named_parameters() if weight.requires_grad}
        self.optimizer = build_optimizer(spec.optimizer, list(self.parameters.values()))
        self.scaler = placement.gradient_scaler()
        self.steps_done = 0
        # Held while the state changes. Whoever holds it sees the state of `steps_done` whole steps, even in mid-step.
        self.changing = threading.Lock()

    @classmethod
    def load(cls, context: RunContext) -> "Learner":
        return cls(load_denoiser(context), context.model.family.denoise, context.spec, context.placement)

    def step(self, batch: Sequence[Microbatch], learning_rate: float) -> StepReport:
        """Leaves the weights as they were if the loss or the gradient is not finite, or on `DoesNotFitError`."""
        spec = self._spec
        set_learning_rate(self.optimizer, learning_rate)
        while True:
            # For what libraries draw from the global generator: dropout, stochastic rounding.
            torch.manual_seed(int(generator(spec.seed, Purpose.LIBRARIES, self.steps_done).integers(2**63)))
            self.optimizer.zero_grad()
            total = accumulate(self.denoiser, self._denoise, batch, self._placement, self.scaler)
            self.scaler.unscale_(self.optimizer)
            norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), spec.optimizer.max_grad_norm or math.inf)
            loss, gradient_norm = torch.stack([total, norm.float()]).tolist()  # The step's one wait for the device.
            finite = math.isfinite(loss) and math.isfinite(gradient_norm)
            with self.changing:
                if finite:
                    self.optimizer.step()
                self.optimizer.zero_grad()
                self.scaler.update()
                # Under fp16, an overflow only means that the scale was too high: it is lower now, so redo the batch.
                if finite or not math.isfinite(loss) or self.scaler.get_scale() <= 1:
                    self.steps_done += 1
                    return StepReport(
                        loss=loss, learning_rate=learning_rate, gradient_norm=gradient_norm, skipped=not finite
                    )


def accumulate(
    denoiser: nn.Module,
    denoise: Denoise,
    batch: Sequence[Microbatch],
    placement: Placement,
    scaler: torch.amp.GradScaler | None = None,
) -> Tensor:
    """Adds up the gradient of the batch's mean loss, and returns that loss."""
    batch_size = sum(len(microbatch.targets) for microbatch in batch)
    total = torch.zeros((), device=placement.device)
    for microbatch in batch:
        try:
            loss = mean_loss(denoiser, denoise, microbatch, placement) * (len(microbatch.targets) / batch_size)
            (scaler.scale(loss) if scaler else loss).backward()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise DoesNotFitError(microbatch.bucket, len(microbatch.targets)) from error
            raise
        total += loss.detach()
    return total


def mean_loss(denoiser: nn.Module, denoise: Denoise, on_host: Microbatch, placement: Placement) -> Tensor:
    microbatch = on_host.to(placement)
    with placement.autocast():
        prediction = denoise(denoiser, microbatch.inputs)
    return mse_loss(prediction.float(), microbatch.targets)
