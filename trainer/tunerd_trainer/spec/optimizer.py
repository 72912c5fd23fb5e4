"""The text encoders' learning rate, and the checks of that rate and of LoRA+."""

from collections.abc import Iterator

from tunerd_proto.v1 import Problem, RunSpec
from tunerd_trainer.core.choices import OPTIMIZERS, default_rate
from tunerd_trainer.core.text_settings import trains_text_encoders
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.values import MAX_RATE, is_given

TEXT_RATE, PLUS_RATIO, REWARM = "lora.text_learning_rate", "lora.plus_ratio", "optimizer.rewarm_steps"
PLUS_METHODS = ("lora", "dora")  # LoKr has no up matrix, and LyCORIS gives all of its factors one rate.


def text_peak_rate(spec: RunSpec) -> float:
    return (trains_text_encoders(spec) and spec.lora.text_learning_rate) or spec.optimizer.learning_rate


def optimizer_problems(spec: RunSpec) -> Iterator[Problem]:
    name, rate = spec.optimizer.name, spec.optimizer.learning_rate
    ratio = (spec.method in PLUS_METHODS and spec.lora.plus_ratio) or 1
    if name in OPTIMIZERS and not OPTIMIZERS[name].has_group_rates:
        other_rates = {PLUS_RATIO: ratio != 1, TEXT_RATE: text_peak_rate(spec) != rate}
        adamw = ["optimizer.name=adamw", f"optimizer.learning_rate={default_rate('adamw', spec.method):g}"]
        adamw += [f"{key}=null" for key in ("optimizer.min_learning_rate", TEXT_RATE) if is_given(spec, key)]
        for key in (key for key, is_used in other_rates.items() if is_used):
            reason = f"{key} cannot work with {name}, which finds one learning rate for all the weights."
            yield fixable("OUT_OF_RANGE", key, reason, [f"{key}=null"], adamw)
    elif max(rate, text_peak_rate(spec)) <= MAX_RATE < max(rate, text_peak_rate(spec)) * ratio:
        reason = f"plus_ratio times the learning rate must be at most {MAX_RATE:g}."
        yield fixable("OUT_OF_RANGE", PLUS_RATIO, reason, [f"{PLUS_RATIO}=null"])
