"""Qwen-Image's step at 1024 pixels on each path, beside the handshake's prediction. Every block is recomputed.

For that, SimpleTuner publishes 1.20 s in bf16 and 2.64 s in weight-only int8, on an H100.
"""

import statistics
from functools import partial

import torch

from benchmarks.gpu.correct import require_ok
from benchmarks.gpu.memory import planned, random_state, take_steps
from tunerd_trainer.hardware.machine import claim_device, peak_memory
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.compilation import CompiledBlocks
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.modules import blocks_of
from tunerd_trainer.problems import ProblemError

COMPILED, OFFLOADED = "compile=always", "model.offloaded_blocks=40"  # About what a card of 24 GB needs in bf16.
CASES = {
    "bf16": (),
    "int8-w8a8, compiled": ("model.quantization=int8-w8a8", COMPILED),
    "bf16, offloaded": (OFFLOADED,),
    "int8-quanto, compiled": ("model.quantization=int8-quanto", COMPILED),
    "int8-w8a8, compiled, offloaded": ("model.quantization=int8-w8a8", COMPILED, OFFLOADED),
    "fp8-w8a8, compiled": ("model.quantization=fp8-w8a8", COMPILED),
    "bf16, compiled": (COMPILED,),
}
SETTINGS = ("gradient_checkpointing=always", "model.max_text_tokens=128")


def cases(device, folder):
    return {name: partial(measure, overrides, device, folder) for name, overrides in CASES.items()}


def measure(overrides, device, folder):
    try:
        recipe, plan = planned("qwen-image", (*SETTINGS, *overrides), device, folder)
    except ProblemError as error:
        require_ok(" ".join(problem.code for problem in error.problems))
    spec, model, placement = recipe.spec, BaseModel(recipe), Placement.of(recipe.spec, f"{device}:0")
    claim_device(placement.device, spec)
    state = random_state(model, spec, placement)
    if is_compiled := COMPILED in overrides:
        torch.compiler.reset()
        CompiledBlocks(blocks_of(state.modules, model.layout.family.transformer_blocks))
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    first, _, *seconds = take_steps(state, model, spec, 7)
    return {
        "ms": round(1000 * statistics.median(seconds)),
        "predicted ms": round(1000 * (plan.compiled if is_compiled else plan.eager).planned),
        "first step's s": round(first),
        "peak MiB": peak_memory(placement.device) // 2**20,
    }
