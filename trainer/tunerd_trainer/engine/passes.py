"""The forward and backward passes over microbatches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.core.files import is_disk_full
from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.ranks import is_group_broken
from tunerd_trainer.hardware.machine import is_out_of_memory
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import DenoiserInput
from tunerd_trainer.models.methods.lora_layer import adapter_switched_off
from tunerd_trainer.models.modules import Modules

Denoise = Callable[[Modules, DenoiserInput], Tensor]


class DoesNotFitError(Exception):
    def __init__(self, bucket: Shape, samples: int) -> None:
        super().__init__(f"{samples} samples of {bucket} do not fit in memory")
        self.bucket, self.samples = bucket, samples


class BackwardError(RuntimeError):
    """The backward pass failed in a way that other code for the same step might avoid."""


def accumulate(
    modules: Modules,
    denoise: Denoise,
    batch: Sequence[Microbatch],
    placement: Placement,
    scaler: torch.amp.GradScaler | None = None,
) -> Tensor:
    """Accumulates the gradient of the samples' weighted loss, and returns that loss."""
    total = torch.zeros((), device=placement.device)
    _zero_experts_gradients(modules)
    for microbatch in batch:
        try:
            loss = weighted_loss(modules, denoise, microbatch, placement)
            _backward(scaler.scale(loss) if scaler else loss)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise DoesNotFitError(microbatch.bucket, len(microbatch.targets)) from error
            raise
        total += loss.detach()
    return total


def _zero_experts_gradients(modules: Modules) -> None:
    """An expert that serves none of these samples has a gradient of zero, whichever samples this process has.

    With no gradient at all, the optimizer would skip it in one process and update it in another.
    """
    for weight in modules.trained_parameters().values() if len(modules.denoisers) > 1 else ():
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)


def _backward(loss: Tensor) -> None:
    try:
        loss.backward()
    except (RuntimeError, AssertionError) as error:  # Compiled code asserts its inputs' strides.
        is_fatal = is_group_broken(error) or isinstance(error, torch.AcceleratorError)  # A CUDA error is sticky.
        if is_fatal or is_out_of_memory(error) or is_disk_full(error):
            raise
        raise BackwardError(str(error) or type(error).__name__) from error


def weighted_loss(modules: Modules, denoise: Denoise, on_host: Microbatch, placement: Placement) -> Tensor:
    microbatch = on_host.to(placement)
    with placement.autocast():
        is_prior = microbatch.targets_base
        targets = _base_prediction(modules, denoise, microbatch.inputs) if is_prior else microbatch.targets
        prediction = denoise(modules, microbatch.inputs)
    errors = mse_loss(prediction.float(), targets.float(), reduction="none")
    if delta := microbatch.huber_delta:  # The smooth form, 2d(sqrt(e + d^2) - d), without its cancellation.
        errors = 2 * delta * errors / ((errors + delta**2).sqrt() + delta)
    if microbatch.masks is not None:
        errors = errors * microbatch.masks
    return (errors.flatten(1).mean(1) * microbatch.weights).sum()


@torch.no_grad()
def _base_prediction(modules: Modules, denoise: Denoise, inputs: DenoiserInput) -> Tensor:
    """Runs uncompiled, since the blocks are compiled with their adapters on."""
    with adapter_switched_off(modules), torch.compiler.set_stance("force_eager"):
        return denoise(modules, inputs)


def recompute_first(modules: Modules, blocks: int) -> None:
    """Checkpoints the first `blocks` blocks. The backward pass frees the later ones' activations before recomputing."""
    orders: defaultdict[bool, dict[nn.Module, int]] = defaultdict(dict)  # A second expert counts its own blocks.
    in_second_expert = {layer for expert in list(modules.denoisers.values())[1:] for layer in expert.modules()}

    def call(block: nn.Module, *inputs: Any) -> Any:
        order = orders[block in in_second_expert]
        if order.setdefault(block, len(order)) < blocks:
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    call_blocks_through(modules, call)


def call_blocks_through(modules: Modules, call: Callable[..., Any]) -> None:
    """Makes diffusers run each checkpointable block as `call(block, *inputs)`."""
    for module in modules.image_models.values():
        module.enable_gradient_checkpointing(call)
