"""The handshake's third stage: runs the training step and the VAE decoder on fake tensors to count memory and work."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tunerd_proto.internal import DryRun, Recipe
from tunerd_proto.v1 import Machine
from tunerd_trainer.core.buckets import Shape, Size, buckets_in, generated_shapes
from tunerd_trainer.core.choices import ALL_BLOCKS, WEIGHT_ONLY
from tunerd_trainer.data.microbatches import Microbatch, example_microbatch
from tunerd_trainer.engine.passes import accumulate, call_blocks_through
from tunerd_trainer.engine.setup import set_up
from tunerd_trainer.handshake.fake_modules import as_loaded, make_fake
from tunerd_trainer.handshake.memory_plan import fit, fit_with_tiles
from tunerd_trainer.handshake.memory_sizes import Counts, samples_per_process
from tunerd_trainer.handshake.memory_timeline import CudaAutocast, LiveBytes, MemoryTimeline, RealIndices
from tunerd_trainer.handshake.step_time import Work
from tunerd_trainer.handshake.vae_memory import VideoVaeMemory
from tunerd_trainer.handshake.work_counter import WorkCounter
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import DenoiserInput
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods.assistant import assistant_weights
from tunerd_trainer.models.modules import Modules, block_lists, blocks_of
from tunerd_trainer.models.pinning import layout_of
from tunerd_trainer.models.quantization import Pack, Packed, Products, count_weights, quantizable_layers
from tunerd_trainer.models.text_encoder_memory import count_text_encoders
from tunerd_trainer.models.video_family import VideoFamily
from tunerd_trainer.problems import refusal


class Pass(NamedTuple):
    """The memory and the work of one forward and backward pass over the largest microbatch."""

    peak: Callable[[float], int]  # For a microbatch that is this share of the largest.
    before_block: list[LiveBytes]  # What is live as each block's forward begins.
    work: tuple[Work, Work]  # Forward and backward.


def dry_run(recipe: Recipe, machine: Machine) -> DryRun:
    """Needs only the model's config files, and touches no device."""
    counter = _Counter(recipe)
    with FakeTensorMode(allow_non_fake_inputs=True), RealIndices():  # type: ignore[no-untyped-call]
        plan = counter.plan(machine)
        one = counter.example(1)
    estimate = plan.estimate
    estimate.cached_caption_bytes = sum(tensor.nbytes for tensor in one.inputs.text.values())
    latents = sum(each.nbytes for each in (one.targets, *one.inputs.references))
    estimate.cached_image_bytes = 2 * latents + sum(image.nbytes for image in one.inputs.paired.values())
    if not layout_of(recipe.model).family.pads_text:
        plan.bytes_per_text_token = estimate.cached_caption_bytes // one.inputs.text_lengths[0]
    return plan


class _Counter:
    def __init__(self, recipe: Recipe) -> None:
        self._spec, self._model = spec, model = recipe.spec, BaseModel(recipe)
        self._placement, self._facts = Placement.of(spec, "cpu"), model.layout.family
        # From the second microbatch on, all gradients are allocated. In the first, they grow as activations are freed.
        self._accumulates = spec.batch_size > 1 or spec.processes > 1 or len(model.layout.denoisers) > 1
        share = samples_per_process(spec)
        self._largest = min(spec.microbatch_size or share, share)
        self._buckets, self._pass = buckets_in(spec, model.layout.canvas), cache(self._count_pass)
        self._validation_references = model.layout.largest_validation_references(spec)
        self._text_encoders = count_text_encoders(model, self._validation_references)
        base: Any = Modules({part: model.skeleton(part) for part in model.layout.denoisers})
        _require_same_size(base.denoiser, recipe)
        self._base, self._block_weights = count_weights(base), _block_weights(base, self._facts.transformer_blocks)
        self._frozen_shapes = {base.get_submodule(name).weight.shape for name in quantizable_layers(base)}
        resident, pack = deepcopy(spec), _pretend_packer(spec.model.quantization)
        resident.model.offload = False  # Offloading changes no pass, so the plan can add it.
        with torch.device("meta"):
            self._modules = set_up(
                lambda part, dtype, _: as_loaded(base[part], dtype), resident, Placement.of(spec, "meta"), model, pack
            )
        clips = (weight for clip in self._modules.text_encoders.values() for weight in clip.parameters())
        frozen_clip = sum(weight.numel() for weight in clips if not weight.requires_grad)
        self._base = replace(self._base, other=self._base.other + assistant_weights(self._modules) + frozen_clip)
        self._vae = as_loaded(model.skeleton("vae"), self._placement.image_decoder)
        self._generated = generated_shapes(spec, model.layout.canvas)
        family = model.family
        self._video_vae = VideoVaeMemory(model, family, self._placement) if isinstance(family, VideoFamily) else None
        idle = (model.skeleton(part) for part in model.layout.idle_experts)
        self._idle_weights = sum(_max_gathered(each, self._facts.blocks) for each in idle)

    def plan(self, machine: Machine) -> DryRun:
        counts, vae = self.counts(), self._video_vae
        if not vae:
            return fit(self._spec, machine, counts)
        idle = self._idle_weights * self._placement.compute.itemsize
        whole, tiled = (
            replace(
                counts,
                validation=idle
                + max(counts.validation + vae.resident, vae.decoding(self._generated, is_tiled=is_tiled)),
                clip_encoding=vae.encoding(self._buckets, is_tiled=is_tiled),
            )
            for is_tiled in (False, True)
        )
        return fit_with_tiles(self._spec, machine, whole, tiled)

    def counts(self) -> Counts:
        make_fake(self._modules)
        make_fake(self._vae)
        with _first_and_last_blocks(self._modules, self._facts.transformer_blocks):
            for bucket in {self._buckets[-1], max(self._buckets), max(self._buckets, key=lambda size: size.height)}:
                self._predict(bucket, "datasets")
            validation = self._validation_peak()
        return Counts(
            base=self._base,
            text_encoders=self._text_encoders,
            trained_shapes=[weight.shape for weight in self._modules.trained_parameters().values()],
            activations=self._activations,
            blocks=lambda: len(self._pass(False).before_block),
            gathered=_max_gathered(self._modules, self._facts.blocks),
            validation=validation,
            block_weights=self._block_weights,
            work=self._work,
            experts=len(self._modules.denoisers),
        )

    def example(self, samples: int, size: Shape | None = None, references: list[Size] | None = None) -> Microbatch:
        return example_microbatch(self._model.family, self._spec, size or self._buckets[-1], samples, references)

    def _activations(self, blocks: int, samples: int, is_sharded: bool) -> int:
        gradients = sum(weight.nbytes for weight in self._modules.trained_parameters().values())
        return max(0, self._peak(blocks, samples / self._largest, is_sharded) - (0 if self._accumulates else gradients))

    def _peak(self, blocks: int, share: float, is_sharded: bool) -> int:
        """The peak with the first `blocks` blocks recomputed, derived from passes that recompute none and all."""
        if self._recomputes_all(blocks):
            return self._pass(True).peak(share)
        peak = (plain := self._pass(False)).peak(share)
        if is_sharded and self._placement.autocasts:  # FSDP frees the cast weights that autocast would keep.
            peak -= plain.before_block[-1].fixed - plain.before_block[blocks].fixed
        if not blocks:
            return peak
        recomputed = self._pass(True)
        saved = plain.before_block[blocks].scaled(share) - recomputed.before_block[blocks].scaled(share)
        return max(recomputed.peak(share), peak - saved)

    def _work(self, blocks: int, samples: int) -> tuple[Work, Work]:
        if self._recomputes_all(blocks):
            forward, backward = self._pass(True).work
        else:
            forward, backward = (plain := self._pass(False)).work
            backward = backward.plus(forward, blocks / len(plain.before_block))
        return forward.for_samples(samples / self._largest), backward.for_samples(samples / self._largest)

    def _recomputes_all(self, blocks: int) -> bool:
        return blocks >= ALL_BLOCKS or blocks >= len(self._pass(False).before_block)

    def _count_pass(self, recomputes: bool) -> Pass:
        modules, trained, before_block = self._modules, self._modules.trained_parameters().values(), []
        for weight in trained:
            weight.grad = torch.empty_like(weight) if self._accumulates else None
        gradients = (weight.grad for weight in trained if weight.grad is not None)
        timeline = MemoryTimeline([*modules.parameters(), *modules.buffers(), *gradients])

        def call(block: nn.Module, *inputs: Any) -> Any:
            before_block.append(timeline.live)
            return self._checkpoint(block, *inputs) if recomputes else block(*inputs)

        call_blocks_through(modules, call)
        microbatch = self.example(self._largest).map(timeline.add)
        with timeline, WorkCounter(self._frozen_shapes) as counter:
            accumulate(modules, self._denoise, [microbatch], self._placement)
        return Pass(cache(timeline.peak), before_block, counter.work)

    def _validation_peak(self) -> int:
        size = max(self._generated, key=math.prod)
        timeline = MemoryTimeline([*self._modules.parameters(), *self._modules.buffers(), *self._vae.parameters()])
        with timeline, torch.no_grad():
            if self._video_vae:  # Its pipeline makes one pass with the prompt and one without. `plan` adds the VAE.
                self._predict(size, "validation.resolution")
                return timeline.peak()
            # With and without the prompt.
            latents = self._predict(size, "validation.resolution", 2, self._validation_references)
            self._model.family.decode_image(self._vae, latents[:1])
        return timeline.peak() + count_weights(self._vae).bytes(self._placement.image_decoder.itemsize)

    def _predict(self, size: Shape, field: str, samples: int = 1, references: list[Size] | None = None) -> Tensor:
        microbatch = self.example(samples, size, references).to(self._placement)
        try:
            with torch.no_grad(), self._placement.autocast():
                prediction = self._denoise(self._modules, microbatch.inputs)
            if prediction.shape != microbatch.targets.shape:
                raise ValueError(f"latents of {list(microbatch.targets.shape)} give {list(prediction.shape)}")
        except (RuntimeError, ValueError, TypeError) as error:
            reason = f"The denoiser cannot process an image of {size}: {str(error).rstrip('.')}."
            fix = "Use another resolution. If none works, the model's components do not match each other."
            raise refusal("SHAPE_MISMATCH", reason, fix, field=field) from error
        return prediction

    def _denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        with self._target_autocast():
            return self._model.family.predict(modules, inputs)

    def _checkpoint(self, block: nn.Module, *inputs: Any) -> Any:
        return checkpoint(
            block, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), self._target_autocast())
        )

    def _target_autocast(self) -> AbstractContextManager[object]:
        return CudaAutocast() if self._spec.device != "cpu" and self._placement.autocasts else nullcontext()


def _require_same_size(denoiser: nn.Module, recipe: Recipe) -> None:
    """Checks a single file's denoiser against the config. The file may have a few extra values, as markers."""
    in_file, expected = recipe.model.denoiser_numbers, sum(each.numel() for each in denoiser.state_dict().values())
    if in_file and not 0 <= in_file - expected < 1000:
        reason = f"model.pipeline's denoiser has {expected:,} weights, but {recipe.spec.model.path}'s has {in_file:,}."
        fix = "Set model.pipeline to the file's base model. Inpainting models and refiners cannot be trained."
        raise refusal("SHAPE_MISMATCH", reason, fix, field="model.pipeline")


def _block_weights(denoiser: nn.Module, block_lists: Collection[str]) -> list[int]:
    """The weights that offloading each block would move to the host."""
    frozen = set(map(denoiser.get_submodule, quantizable_layers(denoiser)))
    layers: list[list[Any]] = [list(frozen.intersection(each.modules())) for each in blocks_of(denoiser, block_lists)]
    return [sum(layer.weight.numel() for layer in block) for block in layers]


def _max_gathered(modules: nn.Module, block_lists: Collection[str]) -> int:
    """The most weights that FSDP gathers at once: those outside the blocks, plus two consecutive blocks."""
    sizes = [sum(weight.numel() for weight in block.parameters()) for block in blocks_of(modules, block_lists)]
    return sum(weight.numel() for weight in modules.parameters()) - sum(sizes) + 2 * max(sizes)


@contextmanager
def _first_and_last_blocks(modules: Modules, names: Collection[str]) -> Iterator[None]:
    """Drops the middle blocks to save time. Without a backward pass, they change neither shapes nor the peak."""
    whole = {blocks: list(blocks) for blocks in block_lists(modules, names)}
    for blocks in whole:
        del blocks[1:-1]
    yield
    for blocks, members in whole.items():
        del blocks[:]
        blocks.extend(members)


def _pretend_packer(quantization: str) -> Pack:
    """Takes the real format's temporary memory. Its work is that of the plain layer, to which `Timing` adds."""

    def pack(weight: Tensor) -> Packed:
        shape, dtype = weight.shape, weight.dtype

        def unpack() -> Tensor:
            return [torch.empty(shape, dtype=dtype) for _ in range(2)][-1]

        def multiply(rows: Tensor, transposed: bool) -> Tensor:
            outputs = rows @ (unpack().T if transposed else unpack())
            torch.empty(2, max(rows.numel(), outputs.numel()), dtype=torch.float32)  # To quantize, and to scale back.
            return outputs

        products = Products(partial(multiply, transposed=True), partial(multiply, transposed=False))
        return Packed({}, unpack, None if quantization in WEIGHT_ONLY else products)

    return pack
