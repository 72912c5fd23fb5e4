"""What a spec must satisfy, as tables. Every rule is asked, so that all the problems come at once."""

import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from tunerd_proto.v1.capabilities_pb2 import Device, Machine, Support
from tunerd_proto.v1.run_pb2 import Problem
from tunerd_proto.v1.spec_pb2 import DatasetSpec, RunSpec
from tunerd_trainer.data.buckets import Canvas, buckets_for, size_for
from tunerd_trainer.handshake.defaults import device_for
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.training.schedules import SCHEDULES

MOST_PROMPTS = 256

# The first value of each works everywhere.
CHOICES: dict[str, tuple[str, ...]] = {
    "method": ("lora", "full"),
    "precision": ("fp32", "bf16", "fp16"),
    "model.quantization": ("none",),
    "optimizer.name": ("adamw",),
    "optimizer.schedule": tuple(SCHEDULES),
    "compile": ("never",),
    "gradient_checkpointing": ("always", "never"),
}


@dataclass(frozen=True)
class Gap:
    """A value that some devices cannot run."""

    field: str
    value: str
    applies: Callable[[Device], bool]
    reason: str


GAPS = (
    Gap(
        "precision",
        "bf16",
        lambda device: device.kind != "cpu" and not device.native_bf16,
        "it has no bfloat16 hardware",
    ),
)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    example: float
    open_low: bool = False

    def holds(self, value: float) -> bool:
        return math.isfinite(value) and self.low <= value <= self.high and not (self.open_low and value == self.low)

    def __str__(self) -> str:
        if self.low == self.high:
            return f"{self.low:g}"
        low = f"more than {self.low:g}" if self.open_low else f"at least {self.low:g}"
        return low if self.high == math.inf else f"{low} and at most {self.high:,}"


RANGES = {
    "model.max_text_tokens": Range(1, 512, 256),
    "model.embedded_guidance": Range(0, math.inf, 1),
    "lora.rank": Range(1, 4096, 16),
    "lora.alpha": Range(0, math.inf, 16, open_low=True),
    "processes": Range(1, 1, 1),
    "seed": Range(0, 2**62, 42),
    "steps": Range(1, math.inf, 1000),
    "epochs": Range(0, 100_000, 1, open_low=True),
    "batch_size": Range(1, 65_536, 8),
    "microbatch_size": Range(1, math.inf, 1),
    "caption_dropout": Range(0, 1, 0.1),
    "optimizer.learning_rate": Range(0, math.inf, 1e-4, open_low=True),
    "optimizer.warmup_steps": Range(0, math.inf, 0),
    "optimizer.weight_decay": Range(0, math.inf, 0.01),
    "optimizer.max_grad_norm": Range(0, math.inf, 1),
    "validation.every": Range(0, math.inf, 250),
    "validation.inference_steps": Range(1, 999, 20),
    "validation.guidance": Range(0, math.inf, 4),
    "checkpoint.every": Range(0, math.inf, 250),
    "checkpoint.keep": Range(1, math.inf, 3),
}
REPEATS = Range(1, 10_000, 1)


def spec_problems(spec: RunSpec, machine: Machine, layout: Layout | None) -> Iterator[Problem]:
    """`spec` has its defaults. The model's files and the datasets are checked elsewhere."""
    for field, choices in CHOICES.items():
        yield from _choice_problems(field, attrgetter(field)(spec), choices)
    for field, allowed in RANGES.items():
        owner, _, name = field.rpartition(".")
        message: Any = attrgetter(owner)(spec) if owner else spec
        if message.HasField(name):
            yield from _range_problems(field, attrgetter(field)(spec), allowed)
    yield from _device_problems(spec, machine)
    if spec.HasField("steps") == spec.HasField("epochs"):
        both = spec.HasField("steps")
        reason = (
            "The spec gives both steps and epochs." if both else "The spec gives no length: neither steps nor epochs."
        )
        yield Problem(
            code="LENGTH", field="steps", reason=reason, fix=_set("epochs", "null") if both else _set("steps", 1000)
        )
    if len(spec.optimizer.betas) != 2 or not all(0 <= beta < 1 for beta in spec.optimizer.betas):
        reason = "It must be two numbers, each at least 0 and below 1."
        yield Problem(
            code="OUT_OF_RANGE", field="optimizer.betas", reason=reason, fix=_set("optimizer.betas", "[0.9,0.999]")
        )
    yield from prompt_problems(spec.validation.prompts, "validation.prompts")
    if layout and spec.validation.resolution:
        yield from _size_problems("validation.resolution", spec.validation.resolution, size_for, layout.canvas)
    if layout and layout.scheduler.get("_class_name", "").startswith("EDM"):
        reason = f"{spec.model.path} was trained with the EDM objective, which tunerd does not have."
        yield Problem(code="FAMILY_UNSUPPORTED", field="model.path", reason=reason, fix="Use another base model.")


def dataset_problems(datasets: Sequence[DatasetSpec], canvas: Canvas | None) -> Iterator[Problem]:
    if not datasets:
        yield Problem(
            code="REQUIRED", field="datasets", reason="There is no dataset.", fix="Add `datasets: [{path: FOLDER}]`."
        )
    for index, dataset in enumerate(datasets):
        yield from _range_problems(f"datasets[{index}].repeats", dataset.repeats, REPEATS)
        if canvas:
            yield from _size_problems(f"datasets[{index}].resolution", dataset.resolution, buckets_for, canvas)


def prompt_problems(prompts: Sequence[str], field: str) -> Iterator[Problem]:
    if len(prompts) > MOST_PROMPTS:
        reason = f"There are {len(prompts)} prompts."
        yield Problem(code="OUT_OF_RANGE", field=field, reason=reason, fix=f"Give at most {MOST_PROMPTS}.")


def unused_settings(spec: RunSpec, layout: Layout) -> Iterator[Problem]:
    """Harmless, but no setting is ignored in silence."""
    model = spec.model
    for field, unused, why in (
        ("lora", spec.HasField("lora") and spec.method != "lora", f"the method is {spec.method}"),
        (
            "model.max_text_tokens",
            model.HasField("max_text_tokens") and not layout.family.default_text_tokens,
            "this model has no T5",
        ),
        (
            "model.embedded_guidance",
            model.HasField("embedded_guidance") and not layout.denoiser.get("guidance_embeds"),
            "this model takes no guidance value",
        ),
    ):
        if unused:
            yield Problem(code="NO_EFFECT", field=field, reason=f"It has no effect, since {why}.")


def support_matrix(machine: Machine) -> list[Support]:
    kinds = {device.kind: device for device in reversed(machine.devices)}
    return [
        Support(field=field, value=value, device=kind, gap=_gap(field, value, device))
        for field, values in CHOICES.items()
        for value in values
        for kind, device in reversed(kinds.items())
    ]


def _gap(field: str, value: str, device: Device) -> str:
    return next((gap.reason for gap in GAPS if (gap.field, gap.value) == (field, value) and gap.applies(device)), "")


def _device_problems(spec: RunSpec, machine: Machine) -> Iterator[Problem]:
    device = device_for(spec, machine)
    if device is None:
        kinds = ", ".join(dict.fromkeys(device.kind for device in machine.devices))
        reason = f"This daemon has no {spec.device} device; it has {kinds}."
        yield Problem(code="DEVICE_ABSENT", field="device", reason=reason, fix=_set("device", "auto"))
        return
    for field, choices in CHOICES.items():
        value = attrgetter(field)(spec)
        if why := _gap(field, value, device):
            reason = f"{value} cannot run on {device.name}: {why}."
            yield Problem(code="DEVICE_CANNOT", field=field, reason=reason, fix=_set(field, choices[0]))


def _choice_problems(field: str, value: str, choices: Sequence[str]) -> Iterator[Problem]:
    if value not in choices:
        (nearest,) = difflib.get_close_matches(value.lower(), choices, n=1) or choices[:1]
        reason = f"{value!r} is not one of: {', '.join(choices)}."
        yield Problem(code="UNKNOWN_VALUE", field=field, reason=reason, fix=_set(field, nearest))


def _range_problems(field: str, value: float, allowed: Range) -> Iterator[Problem]:
    if not allowed.holds(value):
        reason = f"It is {value:g}, and must be {allowed}."
        yield Problem(code="OUT_OF_RANGE", field=field, reason=reason, fix=_set(field, allowed.example))


def _size_problems(field: str, text: str, parse: Callable[[str, Canvas], object], canvas: Canvas) -> Iterator[Problem]:
    try:
        parse(text, canvas)
    except ValueError as error:
        reason = f"{str(error)[0].upper()}{str(error)[1:]}."
        yield Problem(
            code="RESOLUTION", field=field, reason=reason, fix=_set(field, canvas.nearest(canvas.native_side))
        )


def _set(field: str, value: object) -> str:
    return f"--set {field}={value}"
