"""Settings that can run but deserve a warning. No setting is silently ignored."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from tunerd_proto.dataset_files import reference_count
from tunerd_proto.v1 import DatasetSpec, Machine, Problem, RunSpec
from tunerd_trainer.core.buckets import Size, buckets_of, sizes_for
from tunerd_trainer.core.choices import ADAPTERS, OPTIMIZERS
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.core.text_settings import trains_text_encoders, varies_tags
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.compatibility import rescales_guidance
from tunerd_trainer.spec.schedules import CYCLIC_SCHEDULES
from tunerd_trainer.spec.values import is_given
from tunerd_trainer.storage.interface import HUB_SCHEME

DATASET_TEXT_KEYS = ("caption", "default_caption", "trigger", "shuffle_tags", "tag_dropout")
TRAINING_KEYS = ("shuffle_tags", "tag_dropout", "keep_tags", "unmasked_weight", "prior_target")


def setting_warnings(spec: RunSpec, layout: Layout, machine: Machine) -> Iterator[Problem]:
    for field, (is_used, why) in _uses(spec, layout).items():
        if is_given(spec, field) and not is_used and attrgetter(field)(spec) != 0:
            yield Problem(code="NO_EFFECT", field=field, reason=f"{field} has no effect, since {why}.")
    yield from dataset_warnings(spec.datasets, layout)
    for index, dataset in enumerate(spec.validation.datasets):
        for field in (f"validation.datasets[{index}].{key}" for key in TRAINING_KEYS if getattr(dataset, key)):
            yield Problem(code="NO_EFFECT", field=field, reason=f"{field} has no effect on held-out images.")
    yield from unused_text_warnings(layout.family, _text_settings(spec))
    yield from _other_sizes(layout, "validation.resolution", sizes_for(spec.validation.resolution, layout.canvas))
    if (distilled := layout.distilled(spec.model.path)) and not spec.model.assistant_lora:
        reason = f"{spec.model.path} is distilled to generate in a few steps, and plain training undoes that."
        fix = f"Train {distilled.base} instead."
        if distilled.assistant_lora:
            fix += f" Or use --set model.assistant_lora={distilled.assistant_lora}"
        yield Problem(code="DISTILLED_MODEL", field="model.path", reason=reason, fix=fix)
    trains_all = trains_text_encoders(spec) and layout.family.clip_encoders == layout.family.text_encoders
    if trains_all and spec.model.text_quantization != "none":
        reason = "model.text_quantization has no effect, since text encoders that are trained are not quantized."
        yield Problem(code="NO_EFFECT", field="model.text_quantization", reason=reason)
    if spec.batch_size < spec.processes:
        reason = f"batch_size is the total over all {spec.processes} processes, so some of them will get no samples."
        yield fixable("PROCESSES_IDLE", "batch_size", reason, [f"batch_size={spec.processes}"])
    if 0 < spec.steps < spec.optimizer.warmup_steps:
        reason = f"The warm-up is longer than the run's {spec.steps:,} steps, so the rate never reaches its peak."
        yield fixable("RATE_TOO_LOW", "optimizer.warmup_steps", reason, [f"optimizer.warmup_steps={spec.steps // 10}"])
    if spec.optimizer.name == "prodigy" and spec.optimizer.learning_rate < 0.1:
        reason = "Prodigy multiplies its own rate by learning_rate, so with this value it will hardly learn."
        yield fixable("RATE_TOO_LOW", "optimizer.learning_rate", reason, ["optimizer.learning_rate=1"])
    for tracker in (name for name in spec.tracking.trackers if name not in machine.libraries):
        reason, fix = f"Nothing will be logged to {tracker}, which is not installed.", f"Install tunerd[{tracker}]."
        yield Problem(code="LIBRARY_MISSING", field="tracking.trackers", reason=reason, fix=fix)


def dataset_warnings(datasets: Sequence[DatasetSpec], layout: Layout) -> Iterator[Problem]:
    for index, dataset in enumerate(datasets):
        field = f"datasets[{index}]"
        given = {name: getattr(dataset, name) for name in DATASET_TEXT_KEYS} | {"captions": dataset.captions != "none"}
        yield from unused_text_warnings(layout.family, {f"{field}.{name}": value for name, value in given.items()})
        uses = {
            "reference_resolution": (reference_count(dataset), "the dataset has no references"),
            "keep_tags": (varies_tags(dataset), "no tags are shuffled or dropped"),
            "default_caption": (not dataset.caption, "every image gets the dataset's `caption`"),
        }
        for name, (is_used, why) in uses.items():
            if getattr(dataset, name) and not is_used:
                yield Problem(code="NO_EFFECT", field=f"{field}.{name}", reason=f"{field}.{name} has no effect: {why}.")
        yield from _other_sizes(layout, f"{field}.resolution", buckets_of(dataset, layout.canvas)[:1])


def unused_text_warnings(family: FamilyFacts, given: Mapping[str, object]) -> Iterator[Problem]:
    for field in (field for field, value in given.items() if value and not family.takes_text):
        yield Problem(code="NO_EFFECT", field=field, reason=f"{field} has no effect: the model takes no text.")


def _other_sizes(layout: Layout, field: str, sizes: Sequence[Size]) -> Iterator[Problem]:
    own = Size(layout.canvas.native_side, layout.canvas.native_side)
    if layout.family.has_one_size and set(sizes) != {own}:
        reason = f"The model's diffusers pipeline generates only images of {own}, even after this fine-tune."
        yield fixable("SIZE_NOT_GENERATED", field, reason, [f"{field}={own}"])


def _text_settings(spec: RunSpec) -> dict[str, object]:
    return {
        "caption_dropout": spec.caption_dropout,
        "model.text_quantization": spec.model.text_quantization != "none",
        "validation.prompts": any(prompts_in(spec.validation)),
        "validation.drift_prompts": spec.validation.drift_prompts,
        "validation.negative_prompt": spec.validation.negative_prompt,
        "validation.guidance": spec.validation.HasField("guidance"),
    }


def _uses(spec: RunSpec, layout: Layout) -> dict[str, tuple[object, str]]:
    """For each key: whether it is used, and the reason to give if it is not."""
    family, optimizer, objective = layout.family, spec.optimizer, spec.objective
    schedule, strategy = f"the schedule is {optimizer.schedule}", objective.timestep_bias.strategy
    is_logit_normal = (objective.time_sampling != "uniform", "time_sampling is uniform")
    is_range, is_wandb = (strategy == "range", f"the strategy is {strategy}"), "wandb" in spec.tracking.trackers
    is_scored = (spec.validation.scores, "validation.scores is not true")
    return {
        "lora": (spec.method in ADAPTERS, f"the method is {spec.method}"),
        "model.max_text_tokens": (family.takes_text, "the model takes no text"),
        "model.clip_skip": (family.default_clip_skip, "the denoiser does not use CLIP's hidden states"),
        "lora.text_learning_rate": (spec.lora.text_encoders, "lora.text_encoders is not true"),
        "lora.plus_ratio": (spec.method != "lokr" or spec.lora.plus_ratio == 1, "LoKr has no up matrices"),
        "lora.factor": (spec.method == "lokr", f"the method is {spec.method}"),
        "model.embedded_guidance": (layout.embeds_guidance, "the model has no guidance embedding"),
        "model.offload": (family.transformer_blocks, "the model has no transformer blocks"),
        "model.offloaded_blocks": (spec.model.offload, "model.offload is false"),
        "model.pipeline": (layout.is_in_single_file(family.denoiser), "model.path is not a single file"),
        "optimizer.betas": (OPTIMIZERS[optimizer.name].betas, f"{optimizer.name} has no betas"),
        "optimizer.cycles": (optimizer.schedule in CYCLIC_SCHEDULES, schedule),
        "optimizer.power": (optimizer.schedule == "polynomial", schedule),
        "optimizer.rewarm_steps": (optimizer.schedule != "constant", schedule),
        "optimizer.min_learning_rate": (optimizer.schedule != "constant", schedule),
        "objective.noise_offset_probability": (objective.noise_offset, "there is no noise_offset"),
        "objective.logit_mean": is_logit_normal,
        "objective.logit_std": is_logit_normal,
        "objective.huber_delta": (objective.loss == "huber", "the loss is not huber"),
        "objective.timestep_bias.portion": (strategy != "range", is_range[1]),
        "objective.timestep_bias.begin": is_range,
        "objective.timestep_bias.end": is_range,
        "validation.negative_prompt": (family.takes_negative_prompt, "the model's guidance is built in"),
        "validation.guidance_rescale": (rescales_guidance(spec, family), "this model's pipeline lacks it"),
        "validation.timestep_spacing": (not family.flow, "flow-matching schedulers do not use it"),
        "validation.scorer": is_scored,
        "validation.drift_prompts": is_scored,
        "validation.max_scored_images": is_scored,
        "gates.tolerance": (spec.gates.no_worse_than, "there is no gates.no_worse_than"),
        "export.ema": (spec.ema.decay, "the run has no EMA"),
        "export.private": (spec.export.path.startswith(HUB_SCHEME), "nothing is pushed to the Hub"),
        "tracking.project": (is_wandb, "wandb is not among the trackers"),
        "tracking.name": (is_wandb, "wandb is not among the trackers"),
    }
