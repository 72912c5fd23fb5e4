"""Checks the value of each key of a spec."""

import difflib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from google.protobuf.message import Message

from tunerd_proto.scores import TITLES
from tunerd_proto.v1 import Problem, RunSpec
from tunerd_trainer.core.buckets import Canvas, sizes_for
from tunerd_trainer.core.choices import OPTIMIZERS, QUANTIZATIONS, TRACKERS, WEIGHT_ONLY, default_rate, rate_overrides
from tunerd_trainer.core.journal import MAX_STEPS, prompts_in
from tunerd_trainer.core.text import MAX_CAPTION, PLACEHOLDER
from tunerd_trainer.hardware.topology import MAX_PROCESSES
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.scheduler import PREDICTIONS
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.schedules import SCHEDULES
from tunerd_trainer.spec.scores import score_problems
from tunerd_trainer.spec.weights_budget import weights_budget

MAX_PROMPTS, MAX_RESOLUTIONS = 256, 8
MAX_RATE = 1e38  # Near the largest fp32 value.

# The first value of each works everywhere.
CHOICES: dict[str, tuple[str, ...]] = {
    "method": ("lora", "dora", "lokr", "full", "bitfit", "controlnet"),
    "precision": ("fp32", "bf16", "fp16", "pure-bf16"),
    "model.quantization": ("none", *QUANTIZATIONS),
    "model.text_quantization": ("none", *WEIGHT_ONLY),
    "optimizer.name": tuple(OPTIMIZERS),
    "optimizer.schedule": tuple(SCHEDULES),
    "compile": ("auto", "always", "never"),
    "sharding": ("auto", "always", "never"),
    "gradient_checkpointing": ("auto", "always", "never"),
}
# These may be left out.
OPTIONAL_CHOICES = {
    "model.experts": ("both", "high-noise", "low-noise"),
    "model.vae_tiling": ("auto", "never", "decoding", "always"),
    "objective.prediction": tuple(PREDICTIONS),
    "objective.time_sampling": ("logit-normal", "uniform"),
    "objective.loss": ("mse", "huber"),
    "objective.timestep_bias.strategy": ("earlier", "later", "range"),
    "validation.timestep_spacing": ("trailing", "leading", "linspace"),
    "validation.best_by": tuple(TITLES),
}


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    example: float
    open_low: bool = False

    def contains(self, value: float) -> bool:
        return math.isfinite(value) and self.low <= value <= self.high and not (self.open_low and value == self.low)

    def __str__(self) -> str:
        low = f"more than {self.low:g}" if self.open_low else f"at least {self.low:g}"
        return low if self.high == math.inf else f"{low} and at most {self.high:,}"


RANGES = {
    "model.max_text_tokens": Range(1, 512, 256),
    "model.embedded_guidance": Range(0, 60, 1),
    "model.offloaded_blocks": Range(0, math.inf, 0),
    "model.clip_skip": Range(1, 100, 2),
    "lora.rank": Range(1, 4096, 16),
    "lora.alpha": Range(0.001, 10_000, 16),
    "lora.dropout": Range(0, 0.9, 0.1),
    "lora.text_learning_rate": Range(0, MAX_RATE, 5e-5, open_low=True),
    "lora.plus_ratio": Range(0.01, 1000, 16),
    "lora.factor": Range(1, 65_536, 8),
    "objective.min_snr_gamma": Range(0, math.inf, 5, open_low=True),
    "objective.noise_offset": Range(0, 1, 0.05),
    "objective.noise_offset_probability": Range(0, 1, 1),
    "objective.logit_mean": Range(-10, 10, 0),
    "objective.logit_std": Range(0, 10, 1, open_low=True),
    "objective.huber_delta": Range(0.0001, 100, 0.1),
    "objective.timestep_bias.multiplier": Range(0, 1000, 2, open_low=True),
    "objective.timestep_bias.portion": Range(0, 1, 0.25, open_low=True),
    "ema.decay": Range(0, 0.999999, 0.999, open_low=True),
    "processes": Range(1, MAX_PROCESSES, 1),
    "seed": Range(0, 2**62, 42),
    "steps": Range(1, MAX_STEPS, 1000),
    "epochs": Range(0, 100_000, 1, open_low=True),
    "batch_size": Range(1, 65_536, 8),
    "microbatch_size": Range(1, math.inf, 1),
    "caption_dropout": Range(0, 1, 0.1),
    "optimizer.learning_rate": Range(0, MAX_RATE, 1e-4, open_low=True),
    "optimizer.min_learning_rate": Range(0, MAX_RATE, 0),
    "optimizer.warmup_steps": Range(0, math.inf, 0),
    "optimizer.rewarm_steps": Range(0, math.inf, 0),
    "optimizer.weight_decay": Range(0, 10_000, 0.01),
    "optimizer.max_grad_norm": Range(0, math.inf, 1),
    "optimizer.cycles": Range(1, math.inf, 2),
    "optimizer.power": Range(0, math.inf, 2, open_low=True),
    "validation.every": Range(0, math.inf, 250),
    "validation.inference_steps": Range(1, 999, 20),
    "validation.guidance": Range(0, 60, 4),
    "validation.guidance_rescale": Range(0, 1, 0.7),
    "validation.seed": Range(0, 2**62, 42),
    "validation.images_per_prompt": Range(1, 16, 1),
    "validation.split": Range(0, 1_000_000, 0.05),
    "validation.max_scored_images": Range(1, 1_000_000, 1000),
    "checkpoint.every": Range(0, math.inf, 250),
    "checkpoint.keep": Range(1, math.inf, 3),
    "gates.max_validation_loss": Range(0, math.inf, 1),
    "gates.min_improvement": Range(-1, 1, 0.05),
    "gates.min_likeness": Range(-1, 1, 0.6),
    "gates.max_drift": Range(0, 2, 0.2),
    "gates.max_copying": Range(-1, 1, 0.95),
    "gates.tolerance": Range(0, 1, 0.01),
    "early_stopping.patience": Range(1, math.inf, 3),
    "early_stopping.min_improvement": Range(0, 0.5, 0.01),
}


def value_problems(spec: RunSpec, layout: Layout | None) -> Iterator[Problem]:
    """`spec` must have its defaults filled in. The model's files and the datasets are checked elsewhere."""
    for field, choices in CHOICES.items():
        value = attrgetter(field)(spec)
        if field != "gradient_checkpointing":
            yield from choice_problems(field, value, choices)
        elif not re.fullmatch("[0-9]{1,4}", value):
            yield from choice_problems(field, value, choices, ", or a number of blocks")
    for field, choices in OPTIONAL_CHOICES.items():
        yield from choice_problems(field, attrgetter(field)(spec) or choices[0], choices)
    for tracker in (name for name in spec.tracking.trackers if name not in TRACKERS):
        yield from choice_problems("tracking.trackers", tracker, TRACKERS)
    for field, allowed in RANGES.items():
        if is_given(spec, field):
            yield from range_problems(field, attrgetter(field)(spec), allowed, _range_fix(field, spec))
    if spec.HasField("steps") and spec.HasField("epochs"):
        yield fixable("LENGTH", "steps", "The spec gives both steps and epochs.", ["epochs=null"], ["steps=null"])
    if not spec.HasField("steps") and not spec.HasField("epochs"):
        yield fixable("LENGTH", "steps", "The spec gives neither steps nor epochs.", ["steps=1000"], ["epochs=1"])
    if len(spec.optimizer.betas) not in (0, 2) or not all(0 <= beta < 1 for beta in spec.optimizer.betas):
        reason = "betas must be two numbers, each at least 0 and below 1."
        yield fixable("OUT_OF_RANGE", "optimizer.betas", reason, ["optimizer.betas=[0.9,0.999]"])
    if spec.optimizer.min_learning_rate > spec.optimizer.learning_rate > 0:
        reason = f"min_learning_rate is above learning_rate, which is {spec.optimizer.learning_rate:g}."
        yield fixable("OUT_OF_RANGE", "optimizer.min_learning_rate", reason, ["optimizer.min_learning_rate=0"])
    if spec.validation.split > 1 and spec.validation.split % 1 > 0:
        reason = "split must be a fraction below 1, or a whole number of images."
        yield fixable("OUT_OF_RANGE", "validation.split", reason, ["validation.split=0.05"])
    yield from score_problems(spec, layout)
    yield from _budget_problems(spec)
    yield from prompt_problems(prompts_in(spec.validation), "validation.prompts")
    yield from prompt_problems(spec.validation.drift_prompts, "validation.drift_prompts")
    yield from prompt_problems([spec.validation.negative_prompt], "validation.negative_prompt")
    if spec.validation.resolution.count(",") >= MAX_RESOLUTIONS:
        reason, fix = "There are too many validation resolutions.", f"Give at most {MAX_RESOLUTIONS}."
        yield Problem(code="OUT_OF_RANGE", field="validation.resolution", reason=reason, fix=fix)
    elif layout and spec.validation.resolution:
        yield from size_problems("validation.resolution", partial(sizes_for, spec.validation.resolution), layout.canvas)
    if layout and layout.scheduler.get("_class_name", "").startswith("EDM"):
        reason = f"{spec.model.path} was trained with the EDM objective, which tunerd does not support."
        yield Problem(code="FAMILY_UNSUPPORTED", field="model.path", reason=reason, fix="Use another base model.")


def is_given(spec: RunSpec, key: str) -> bool:
    owner, _, name = key.rpartition(".")
    message: Any = attrgetter(owner)(spec) if owner else spec
    given = (value for field, value in message.ListFields() if field.name == name)
    return any(not isinstance(value, Message) or value.ListFields() for value in given)


def prompt_problems(prompts: Sequence[str], field: str) -> Iterator[Problem]:
    if len(prompts) > MAX_PROMPTS:
        reason = f"There are {len(prompts)} prompts."
        yield Problem(code="OUT_OF_RANGE", field=field, reason=reason, fix=f"Give at most {MAX_PROMPTS}.")
    if any(PLACEHOLDER in prompt for prompt in prompts):
        reason = (
            f"A prompt contains {PLACEHOLDER}, which is filled in only in a spec whose datasets have one `trigger`."
        )
        yield Problem(code="TRIGGER_MISSING", field=field, reason=reason, fix="Write the trigger word itself.")
    if any(len(prompt) > MAX_CAPTION for prompt in prompts):
        reason = f"A prompt is longer than {MAX_CAPTION:,} characters."
        yield Problem(code="OUT_OF_RANGE", field=field, reason=reason, fix="Shorten it.")


def _budget_problems(spec: RunSpec) -> Iterator[Problem]:
    try:
        weights_budget(spec)
    except ValueError as error:
        yield fixable("WRONG_TYPE", "checkpoint.weights_budget", str(error), ["checkpoint.weights_budget=20GB"])


def choice_problems(field: str, value: str, choices: Sequence[str], or_else: str = "") -> Iterator[Problem]:
    if value not in choices:
        short = value.lower().removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
        (nearest,) = difflib.get_close_matches(short, choices, n=1) or choices[:1]
        reason = f"{value!r} is not one of: {', '.join(choices)}{or_else}."
        yield fixable("UNKNOWN_VALUE", field, reason, [f"{field}={nearest}"])


def _range_fix(field: str, spec: RunSpec) -> list[str]:
    """The overrides for a key whose example value could break a rule about another key. Empty for other keys."""
    if field == "optimizer.learning_rate":
        return rate_overrides(default_rate(spec.optimizer.name, spec.method), spec.optimizer.min_learning_rate)
    return []


def range_problems(field: str, value: float, allowed: Range, fix: Sequence[str] = ()) -> Iterator[Problem]:
    if not allowed.contains(value):
        reason = f"{field.rpartition('.')[2]} must be {allowed}, but is {value:g}."
        yield fixable("OUT_OF_RANGE", field, reason, fix or [f"{field}={allowed.example}"])


def size_problems(field: str, parse: Callable[[Canvas], object], canvas: Canvas) -> Iterator[Problem]:
    try:
        parse(canvas)
    except ValueError as error:
        reason = f"{str(error)[0].upper()}{str(error)[1:]}."
        yield fixable("RESOLUTION", field, reason, [f"{field}={canvas.nearest(canvas.native_side)}"])
