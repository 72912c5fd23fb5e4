"""Finds objectives and methods that do not fit the model's family, or each other."""

import re
from collections.abc import Iterator

from tunerd_proto.v1 import Problem, RunSpec, TimestepBiasSpec
from tunerd_trainer.core.choices import METHOD_ROLES
from tunerd_trainer.core.text_settings import trains_text_encoders
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.optimizer import optimizer_problems
from tunerd_trainer.spec.values import is_given

DIFFUSION_KEYS = ("prediction", "zero_terminal_snr", "min_snr_gamma", "timestep_bias")
FLOW_KEYS = ("time_sampling", "logit_mean", "logit_std", "shift")


def compatibility_problems(spec: RunSpec, layout: Layout | None) -> Iterator[Problem]:
    objective = spec.objective
    if objective.shift not in ("", "resolution") and not (
        re.fullmatch(r"\d{0,3}\.?\d{1,9}", objective.shift) and float(objective.shift)
    ):
        reason = f"{objective.shift[:80]!r} is neither `resolution` nor a number above 0 and below 1,000."
        yield fixable("UNKNOWN_VALUE", "objective.shift", reason, ["objective.shift=3"])
    yield from optimizer_problems(spec)
    if not layout:
        return
    family = layout.family
    for key in (f"objective.{name}" for name in (DIFFUSION_KEYS if family.flow else FLOW_KEYS)):
        if is_given(spec, key) and (key != "objective.zero_terminal_snr" or objective.zero_terminal_snr):
            wanted, actual = ("diffusion", "flow matching") if family.flow else ("flow-matching", "diffusion")
            reason = f"{key} is for {wanted} models, but {family.name} is trained by {actual}."
            yield fixable("WRONG_OBJECTIVE", key, reason, [f"{key}=null"])
    if objective.zero_terminal_snr and objective.prediction == "epsilon" and not family.flow:
        reason = "zero_terminal_snr needs prediction `v` or `sample`: at zero SNR, epsilon gives no training signal."
        fixes = (["objective.prediction=v"], ["objective.zero_terminal_snr=false"])
        yield fixable("WRONG_OBJECTIVE", "objective.zero_terminal_snr", reason, *fixes)
    if is_given(spec, "objective.timestep_bias") and not family.flow:
        yield from _bias_problems(objective.timestep_bias, layout.scheduler.get("num_train_timesteps", 1000))
    yield from _text_problems(spec, layout)
    if spec.compile == "always" and not family.transformer_blocks:
        reason = f"Only transformer blocks are compiled, and {family.name} has none."
        yield fixable("CANNOT_COMPILE", "compile", reason, ["compile=auto"])
    if not (roles := set(METHOD_ROLES.get(spec.method, ()))).issubset(family.roles):
        names = " and ".join(each.name for each in FAMILIES.values() if roles.issubset(each.roles))
        reason = f"The method {spec.method} works with {names}, but this model is {family.name}."
        yield Problem(code="FAMILY_UNSUPPORTED", field="method", reason=reason, fix="Use another model or method.")


def _text_problems(spec: RunSpec, layout: Layout) -> Iterator[Problem]:
    family = layout.family
    if trains_text_encoders(spec) and not family.clip_count:
        reason = f"Only CLIP text encoders can be trained, and {family.name} has none."
        yield fixable("FAMILY_UNSUPPORTED", "lora.text_encoders", reason, ["lora.text_encoders=null"])
    layers = min((layout.configs[name].get("num_hidden_layers", 12) for name in family.clip_encoders), default=0)
    if family.default_clip_skip and spec.model.clip_skip > layers:
        reason = f"clip_skip is {spec.model.clip_skip}, but the text encoder has only {layers} layers."
        yield fixable("OUT_OF_RANGE", "model.clip_skip", reason, ["model.clip_skip=null"])


def _bias_problems(bias: TimestepBiasSpec, timesteps: int) -> Iterator[Problem]:
    key = "objective.timestep_bias"
    if not bias.strategy:
        yield fixable("REQUIRED", f"{key}.strategy", "timestep_bias needs a strategy.", [f"{key}.strategy=later"])
    elif bias.strategy == "range" and not 0 <= bias.begin < bias.end <= timesteps:
        reason = f"{bias.begin} to {bias.end} is not a valid range within the model's {timesteps:,} timesteps."
        yield fixable("OUT_OF_RANGE", f"{key}.end", reason, [f"{key}.begin=0", f"{key}.end={timesteps // 2}"])


def rescales_guidance(spec: RunSpec, family: FamilyFacts) -> bool:
    """diffusers' ControlNet pipelines have no `guidance_rescale`."""
    return family.rescales_guidance and spec.method != "controlnet"
