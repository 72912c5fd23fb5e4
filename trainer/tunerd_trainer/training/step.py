"""One optimizer step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from tunerd_proto.v1.run_pb2 import StepReport
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.batches import Microbatch
from tunerd_trainer.data.randomness import Purpose, generator
from tunerd_trainer.training.methods import METHODS


class Learner:
    """The denoiser with its optimizer: all the state that training changes."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        spec, method = context.spec, METHODS[context.spec.method]
        self.denoiser = method.load(context).train()
        if spec.gradient_checkpointing == "always":
            self.denoiser.enable_gradient_checkpointing()  # type: ignore[operator]
        self.weights = method.weights(self.denoiser)
        self.parameters = {name: weight for name, weight in self.denoiser.named_parameters() if weight.requires_grad}
        first_beta, second_beta = spec.optimizer.betas
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(),
            betas=(first_beta, second_beta),
            weight_decay=spec.optimizer.weight_decay,
            fused=True,
        )
        self.scaler = context.placement.gradient_scaler()

    def step(self, step: int, batch: Sequence[Microbatch], learning_rate: float) -> StepReport:
        """Leaves the weights as they were if the loss or the gradient is not finite."""
        spec = self._context.spec
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        while True:
            # For what libraries draw from the global generator, such as dropout.
            torch.manual_seed(int(generator(spec.seed, Purpose.LIBRARIES, step).integers(2**63)))
            total = self.accumulate(batch)
            self.scaler.unscale_(self.optimizer)
            norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), spec.optimizer.max_grad_norm or math.inf)
            loss, gradient_norm = torch.stack([total, norm.float()]).tolist()  # The step's one wait for the device.
            finite = math.isfinite(loss) and math.isfinite(gradient_norm)
            if finite:
                self.optimizer.step()
            self.optimizer.zero_grad()
            self.scaler.update()
            # Under fp16, an overflow only means that the scale was too high: it is lower now, so redo the batch.
            if finite or not math.isfinite(loss) or self.scaler.get_scale() <= 1:
                return StepReport(
                    loss=loss, learning_rate=learning_rate, gradient_norm=gradient_norm, skipped=not finite
                )

    def accumulate(self, batch: Sequence[Microbatch]) -> Tensor:
        """Adds up the gradient of the batch's mean loss, and returns that loss."""
        placement, family = self._context.placement, self._context.model.family
        total = torch.zeros((), device=placement.device)
        for on_host in batch:
            microbatch = on_host.to(placement)
            with placement.autocast():
                prediction = family.denoise(self.denoiser, microbatch.inputs)
            share = len(microbatch.targets) / self._context.spec.batch_size
            loss = mse_loss(prediction.float(), microbatch.targets) * share
            self.scaler.scale(loss).backward()
            total += loss.detach()
        return total
