"""The handshake's estimate beside the measured peak, of a step and of a validation image.

The weights are random, and drawn on the device, so that no file of a full-size model is written or read.
"""

import time
from functools import partial
from itertools import pairwise

import psutil
import torch

from tests.support import models
from tests.support.data import write_images
from tests.support.full_sizes import full_size_configs
from tests.support.memory import PeakMeter
from tunerd import load_spec
from tunerd_trainer.core.buckets import buckets_in, generated_shapes
from tunerd_trainer.data.microbatches import example_microbatch
from tunerd_trainer.engine.setup import set_up
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.handshake.dry_run import dry_run
from tunerd_trainer.handshake.memory_sizes import step_peak
from tunerd_trainer.hardware.machine import claim_device, describe_machine
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.loading import BaseModel

CASES = {
    "flux LoRA": (),
    "flux LoRA, int8, 43 blocks recomputed": ("model.quantization=int8-quanto", "gradient_checkpointing=43"),
    "flux LoRA, offloaded, recomputed": ("gradient_checkpointing=always", "model.offloaded_blocks=57"),
    "flux LoRA, int8-w8a8, 20 blocks offloaded": ("model.quantization=int8-w8a8", "model.offloaded_blocks=20"),
    "sdxl LoRA, batch 4": ("batch_size=4",),
    "sdxl full": ("method=full",),
    "sd3 LoRA": (),
    "sd LoRA, fp16, batch 4": ("precision=fp16", "batch_size=4"),
    "pixart-sigma full, pure-bf16": ("method=full", "precision=pure-bf16", "optimizer.name=adamw-bf16"),
    "f-lite LoRA, recomputed": ("gradient_checkpointing=always",),
    "wan LoRA, recomputed": ("gradient_checkpointing=always",),
}


def cases(device, folder):
    return {name: partial(compare, name, device, folder) for name in CASES}


def compare(name, device, folder):
    recipe, plan = planned(name.split()[0], CASES[name], device, folder)
    spec, model, placement = recipe.spec, BaseModel(recipe), Placement.of(recipe.spec, f"{device}:0")
    claim_device(placement.device, spec)
    meter, state = PeakMeter(device), {}

    def load():
        state["state"] = random_state(model, spec, placement)

    meter.peak_of(load)
    step = meter.peak_of(lambda: take_steps(state["state"], model, spec))
    figures = {"step": beside(step_peak(plan.estimate), step)}
    if device == "cuda":
        figures["reserved"] = f"{torch.cuda.max_memory_reserved() / 2**20:.0f} MiB"
    image = meter.peak_of(lambda: generate(state["state"], model, spec, placement))
    figures["image"] = beside(plan.estimate.validation_peak_bytes, image)
    if spec.model.offload:
        figures["host"] = f"{psutil.Process().memory_info().rss / 2**20:.0f} MiB"
    return figures


def planned(family, overrides, device, folder):
    tiny = models.build(family, folder / "tiny")
    model, size = {"path": tiny, "max_text_tokens": models.text_tokens(family)}, {"resolution": "128x128"}
    if device == "cuda":
        model, size = {"path": full_size_configs(family, tiny, folder / "model")}, {}
    values = {"model": model, "device": device, "precision": "bf16", "steps": 2, "validation": {"prompts": "a fox"}}
    spec = load_spec(values | {"datasets": [{"path": write_images(folder / "images")} | size]}, overrides)
    machine = describe_machine()
    recipe = check_rules(spec, machine).recipe
    recipe.spec.model.offload = spec.model.HasField("offloaded_blocks")  # Past the rules, which refuse it on a CPU.
    plan = dry_run(recipe, machine)
    recipe.spec.model.vae_tiling = plan.vae_tiling
    recipe.spec.microbatch_size, recipe.spec.gradient_checkpointing = plan.microbatch_size, plan.gradient_checkpointing
    return recipe, plan


def random_state(model, spec, placement):
    draw = partial(drawn, model.skeleton(model.layout.family.denoiser), device=placement.device)
    return TrainState(
        set_up(lambda part, dtype, _: draw(dtype), spec, placement, model), model.family.denoise, spec, placement
    )


@torch.no_grad()
def drawn(skeleton, dtype, device):
    module = torch.nn.Module.to(skeleton, dtype).to_empty(device=device)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        is_gain = tensor.ndim == 1 and name.endswith("weight")
        tensor.normal_(float(is_gain), tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.02)
    for layer in module.modules():  # Qwen-Image keeps its rotary tables as plain attributes.
        for name, table in vars(layer).items():
            if isinstance(table, torch.Tensor) and table.is_meta:
                setattr(layer, name, torch.ones_like(table, device=HOST))
    return module.eval()


def take_steps(state, model, spec, count=2):
    """At least two, since the first makes the optimizer's state. Returns the time of each."""
    blank = example_microbatch(model.family, spec, buckets_in(spec, model.layout.canvas)[-1], spec.batch_size)
    for tensor in (blank.inputs.latents, blank.targets, *blank.inputs.text.values()):
        tensor.uniform_()
    ends = [time.perf_counter()]
    for _ in range(count):
        assert not optimizer_step(state, blank.split(spec.microbatch_size), 1e-6).skipped, "the gradient is not finite"
        ends.append(time.perf_counter())
    return [end - start for start, end in pairwise(ends)]


@torch.no_grad()
def generate(state, model, spec, placement):
    size = generated_shapes(spec, model.layout.canvas)[0]
    text = example_microbatch(model.family, spec, size, 1).to(placement).inputs.text
    vae = drawn(model.skeleton("vae"), placement.image_decoder, placement.device)
    parts = {
        "vae": vae,
        "scheduler": model.scheduler(spec.objective),
        model.layout.family.denoiser: state.modules.denoiser,
    }
    options = {"width": size.width, "height": size.height, "num_inference_steps": 2, "generator": torch.Generator(HOST)}
    options |= {"num_frames": size.frames} if model.layout.family.video else {}
    model.family.set_vae_tiling(vae, spec.model.vae_tiling in ("decoding", "always"))
    with state.evaluating(), placement.autocast():
        latents = model.family.sample(model.family.pipeline(**parts), text, text, **options)
    model.family.decode_image(vae, latents)


def beside(estimated, measured):
    return f"{estimated / 2**20:.0f} MiB estimated / {measured / 2**20:.0f} measured = {estimated / measured:.2f}"
