"""One optimizer step, for every family, method and number of processes."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tunerd_proto.v1 import StepReport
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.optimizers import set_learning_rates
from tunerd_trainer.engine.passes import accumulate
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.hardware.machine import seed_libraries


def optimizer_step(
    state: TrainState, share: Sequence[Microbatch], learning_rate: float, text_ratio: float = 1
) -> StepReport:
    """`share` is this process's part of the batch. The text encoders' rate is `text_ratio` times `learning_rate`.

    The weights stay as they were if the loss or the gradient is not finite, or on `DoesNotFitError`.
    """
    max_norm, device = state.spec.optimizer.max_grad_norm, state.placement.device
    rates = [learning_rate * group.ratio * (text_ratio if group.is_text else 1) for group in state.groups]
    set_learning_rates(state.optimizer, rates)
    # Dropout must differ between the processes, and the optimizer's stochastic rounding must not.
    seeds = generator(state.spec.seed, Purpose.LIBRARIES, state.steps_done).integers(2**62, size=2).tolist()
    while True:
        seed_libraries(device, seeds[0] + state.ranks.rank)
        total = compute_gradient(state, share)
        state.scaler.unscale_(state.optimizer)
        norm = state.distribution.gradient_norm()
        loss, gradient_norm = torch.stack([total, norm.float()]).tolist()  # The step's only device sync.
        finite = math.isfinite(loss) and math.isfinite(gradient_norm)
        if 0 < max_norm < gradient_norm:
            torch.nn.utils.clip_grads_with_norm_(state.parameters.values(), max_norm, norm)
        seed_libraries(device, seeds[1])
        with state.lock:
            if finite:
                state.optimizer.step()
            if finite and state.ema:
                state.ema.update(state.parameters | state.averages, state.steps_done)
            state.optimizer.zero_grad()
            state.scaler.update()
            # Under fp16, an overflow only means that the loss scale was too high. It is lower now, so redo the batch.
            if finite or not math.isfinite(loss) or state.scaler.get_scale() <= 1:
                state.steps_done += 1
                return StepReport(
                    loss=loss, learning_rate=learning_rate, gradient_norm=gradient_norm, skipped=not finite
                )


def compute_gradient(state: TrainState, share: Sequence[Microbatch]) -> Tensor:
    """Leaves the whole batch's gradient on `state.parameters`, and returns the whole batch's loss."""
    state.optimizer.zero_grad()
    passes = partial(accumulate, state.modules, state.denoise, placement=state.placement, scaler=state.scaler)
    return state.distribution.gradient(passes, share)
