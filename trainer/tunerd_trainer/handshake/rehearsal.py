"""The handshake's third stage: the run's own step and decoder, on tensors that have shapes but no data."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tunerd_proto.internal.job_pb2 import Rehearsal
from tunerd_proto.internal.stored_pb2 import Recipe
from tunerd_proto.v1.capabilities_pb2 import Machine
from tunerd_trainer.choices import ALL_BLOCKS
from tunerd_trainer.data.batches import Microbatch, blank_microbatch
from tunerd_trainer.data.buckets import Size, buckets_in, sizes_for
from tunerd_trainer.families.interface import DenoiserInput
from tunerd_trainer.handshake.fitting import Counts, fit
from tunerd_trainer.handshake.timeline import MARKED_BATCH, CudaAutocast, MemoryTimeline
from tunerd_trainer.methods.kinds import new_controlnet
from tunerd_trainer.models.blocks import blocks_of
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.quantization import Unpack, count_weights
from tunerd_trainer.problems import refusal
from tunerd_trainer.training.denoiser import packer_of, set_up
from tunerd_trainer.training.passes import accumulate
from tunerd_trainer.training.placement import Placement


def rehearse(recipe: Recipe, machine: Machine) -> Rehearsal:
    """Needs only the model's config files, and touches no device."""
    stage = _Stage(recipe, machine)
    with FakeTensorMode():
        return stage.rehearse()


class _Stage:
    def __init__(self, recipe: Recipe, machine: Machine) -> None:
        self._spec, self._machine, self._model = recipe.spec, machine, BaseModel(recipe)
        self._placement = Placement.of(self._spec, "cpu")
        # From the second microbatch on, the gradients are all there. In the first, they grow as activations are freed.
        self._accumulates = self._spec.batch_size > 1 or self._spec.processes > 1
        layout = self._model.layout
        self._buckets = buckets_in(self._spec, layout.canvas)
        self._largest = self._buckets[-1]
        self._text_shapes = self._model.family.text_shapes()
        self._text_encoders = count_weights(*(self._model.skeleton(part) for part in layout.family.text_encoders))
        base = self._model.skeleton(layout.family.denoiser)
        self._base = count_weights(base)
        pack = _pretend_to_pack if packer_of(self._spec.model) else None
        _require_same_size(base, recipe)
        with torch.device("meta"):
            self._denoiser: Any = set_up(
                partial(_cast, base), self._spec, Placement.of(self._spec, "meta"), self._model, pack
            )
        self._shallow = _cast(self._model.skeleton(layout.family.denoiser), self._placement.compute)
        _keep_first_and_last_blocks(self._shallow)
        if self._spec.method == "controlnet":
            with torch.device("meta"):
                controlnet = new_controlnet(self._model.skeleton(layout.family.denoiser), self._model)
            self._shallow.controlnet = _cast(controlnet, self._placement.compute)
            _keep_first_and_last_blocks(controlnet)
        self._vae = _cast(self._model.skeleton("vae"), self._placement.image_decoder)

    def rehearse(self) -> Rehearsal:
        placement = self._placement
        for model in (self._denoiser, self._shallow, self._vae):
            _make_fake(model)
        for bucket in {self._largest, max(self._buckets), max(self._buckets, key=lambda size: size.height)}:
            self._predict(bucket, "datasets")
        trained = [weight for weight in self._denoiser.parameters() if weight.requires_grad]
        timeline = cache(lambda recomputes: self._step_timeline(recomputes, trained))
        counts = Counts(
            base=self._base,
            text_encoders=self._text_encoders,
            trained_shapes=[weight.shape for weight in trained],
            activations=partial(self._activations, timeline, sum(weight.nbytes for weight in trained)),
            blocks=lambda: len(timeline(False).marks),
            gathered=_most_gathered(self._denoiser),
            drawing=self._drawing_peak(),
        )
        rehearsal = fit(self._spec, self._machine, counts)
        rehearsal.estimate.cached_caption_bytes = (
            sum(map(math.prod, self._text_shapes.values())) * placement.compute.itemsize
        )
        one = self._microbatch(self._largest, 1)
        conditioning = 0 if one.inputs.conditioning is None else one.inputs.conditioning.nbytes
        rehearsal.estimate.cached_image_bytes = (
            2 * one.targets.numel() * placement.image_encoder.itemsize + conditioning
        )
        return rehearsal

    def _activations(
        self, timeline: Callable[[bool], MemoryTimeline], gradients: int, blocks: int, samples: int, is_sharded: bool
    ) -> int:
        """With the first `blocks` recomputed. One pass that recomputes none, and one all, give every case."""
        peak = timeline(True).peak(samples) if blocks else 0
        if blocks < ALL_BLOCKS and blocks < len((plain := timeline(False)).marks):
            spared = plain.at_mark(blocks, samples) - timeline(True).at_mark(blocks, samples) if blocks else 0
            if is_sharded and self._placement.is_mixed:  # Autocast's copies of the weights, which FSDP would free.
                spared += plain.at_mark(-1, 0) - plain.at_mark(blocks, 0)
            peak = max(peak, plain.peak(samples) - spared)
        return max(0, peak - (0 if self._accumulates else gradients))

    def _step_timeline(self, recomputes: bool, trained: list[Tensor]) -> MemoryTimeline:
        """It has a mark before each block."""
        denoiser = self._denoiser
        for weight in trained:
            weight.grad = torch.empty_like(weight) if self._accumulates else None
        gradients = (weight.grad for weight in trained if weight.grad is not None)
        timeline = MemoryTimeline([*denoiser.parameters(), *denoiser.buffers(), *gradients])

        def call(block: nn.Module, *inputs: Any) -> Any:
            timeline.mark()
            return self._checkpoint(block, *inputs) if recomputes else block(*inputs)

        denoiser.enable_gradient_checkpointing(call)
        with timeline:
            accumulate(denoiser, self._denoise, [self._microbatch(self._largest, MARKED_BATCH)], self._placement)
        return timeline

    def _drawing_peak(self) -> int:
        size = max(sizes_for(self._spec.validation.resolution, self._model.layout.canvas), key=math.prod)
        timeline = MemoryTimeline([*self._shallow.parameters(), *self._shallow.buffers(), *self._vae.parameters()])
        with timeline, torch.no_grad():
            latents = self._predict(size, "validation.resolution", samples=2)  # With and without the prompt.
            self._model.family.decode_image(self._vae, latents[:1])
        return timeline.peak(1) + count_weights(self._vae).bytes(self._placement.image_decoder.itemsize)

    def _predict(self, size: Size, field: str, samples: int = 1) -> Tensor:
        microbatch = self._microbatch(size, samples).to(self._placement)
        try:
            with torch.no_grad(), self._placement.autocast():
                prediction = self._denoise(self._shallow, microbatch.inputs)
            if prediction.shape != microbatch.targets.shape:
                raise ValueError(f"latents of {list(microbatch.targets.shape)} give {list(prediction.shape)}")
        except (RuntimeError, ValueError, TypeError) as error:
            reason = f"The denoiser does not take an image of {size}: {str(error).rstrip('.')}."
            fix = "Use another resolution. If none works, the model's parts do not belong together."
            raise refusal("SHAPE_MISMATCH", reason, fix, field=field) from error
        return prediction

    def _denoise(self, denoiser: nn.Module, inputs: DenoiserInput) -> Tensor:
        with self._target_autocast():
            return self._model.family.denoise(denoiser, inputs)

    def _checkpoint(self, block: nn.Module, *inputs: Any) -> Any:
        return checkpoint(
            block, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), self._target_autocast())
        )

    def _target_autocast(self) -> AbstractContextManager[object]:
        return CudaAutocast() if self._spec.device != "cpu" and self._placement.is_mixed else nullcontext()

    def _microbatch(self, size: Size, samples: int) -> Microbatch:
        return blank_microbatch(self._model, self._spec, self._placement, size, samples)


def _require_same_size(denoiser: nn.Module, recipe: Recipe) -> None:
    """A single file may hold a few numbers more, as markers."""
    in_file, numbers = recipe.model.denoiser_numbers, sum(each.numel() for each in denoiser.state_dict().values())
    if in_file and not 0 <= in_file - numbers < 1000:
        reason = f"Its denoiser has {numbers:,} weights, and that in {recipe.spec.model.path} has {in_file:,}."
        fix = "Give the model that the file was trained from. Inpainting models and refiners cannot be trained."
        raise refusal("SHAPE_MISMATCH", reason, fix, field="model.pipeline")


def _most_gathered(denoiser: nn.Module) -> int:
    """The weights that sharding holds whole at one time: those outside the blocks, a block and the next."""
    sizes = [sum(weight.numel() for weight in block.parameters()) for block in blocks_of(denoiser)]
    return sum(weight.numel() for weight in denoiser.parameters()) - sum(sizes) + 2 * max(sizes)


def _keep_first_and_last_blocks(model: nn.Module) -> None:
    """Without a backward pass, the blocks between them add nothing to the shapes or the peak, only time."""
    for name, blocks in list(model.named_modules()):
        if (name == "blocks" or name.endswith("transformer_blocks")) and isinstance(blocks, nn.ModuleList):
            del blocks[1:-1]


def _cast(model: nn.Module, dtype: torch.dtype, device: object = None) -> nn.Module:
    return nn.Module.to(model, dtype)  # diffusers' own `to` warns.


def _make_fake(model: nn.Module) -> None:
    """Onto the CPU, whose attention and autocast behave as a GPU's do. The meta device's do not."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _pretend_to_pack(weight: Any) -> Unpack:
    shape, dtype = weight.shape, weight.dtype
    return lambda: torch.empty(shape, dtype=dtype) + 0  # Unpacking takes a second buffer for a moment.
