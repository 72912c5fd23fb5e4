"""Over the whole range of every numeric key, a spec is refused with a fix that passes, or it runs."""

import math
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tunerd import load_spec
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.library import check, train
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.spec import datasets as dataset_values
from tunerd_trainer.spec import priors, values

MAX_STEPS, MAX_ROUNDS_OF_FIXES = 3, 3
OPTIMIZERS = ["adamw", "lion", "adafactor", "prodigy", "adamw-schedule-free"]
NAMED_FAILURES = {"NOT_FINITE", "GATE_MISSED"}
SCORED = ["validation.prompts=a fox", "validation.scorer={scorer}"]
# What makes a key take effect.
CONTEXTS = {
    "objective.min_snr_gamma": ["family=sd"],
    "objective.noise_offset_probability": ["objective.noise_offset=0.1"],
    "objective.huber_delta": ["objective.loss=huber"],
    "objective.timestep_bias.begin": ["objective.timestep_bias.end=900", "objective.timestep_bias.strategy=range"],
    "objective.timestep_bias.end": ["objective.timestep_bias.strategy=range"],
    "objective.timestep_bias.multiplier": ["objective.timestep_bias.strategy=later"],
    "objective.timestep_bias.portion": ["objective.timestep_bias.strategy=earlier"],
    "objective.timestep_bias": ["family=sd"],
    "model.embedded_guidance": ["family=flux"],
    "model.clip_skip": ["family=sd"],
    "lora.factor": ["method=lokr"],
    "datasets[0].keep_tags": ["datasets[0].shuffle_tags=true"],
    "epochs": ["steps=null"],
    "lora.text_learning_rate": ["family=sd", "lora.text_encoders=true"],
    "optimizer.cycles": ["optimizer.schedule=sine"],
    "optimizer.power": ["optimizer.schedule=polynomial"],
    "optimizer.min_learning_rate": ["optimizer.schedule=linear"],
    "validation": ["validation.prompts=a fox"],
    "validation.guidance_rescale": ["family=sd"],
    "validation.max_scored_images": SCORED,
    "gates": ["validation.split=1"],
    "gates.min_likeness": SCORED,
    "gates.max_drift": SCORED,
    "gates.max_copying": SCORED,
    "early_stopping": ["validation.split=1", "validation.every=1", "early_stopping.patience=2"],
}
LIMITS = values.RANGES | {
    "datasets[0].repeats": dataset_values.REPEATS,
    "datasets[0].weight": dataset_values.WEIGHT,
    "datasets[0].max_skipped": dataset_values.MAX_SKIPPED,
    "datasets[0].prior_preservation": priors.WEIGHT,
    **{f"datasets[0].{key}": allowed for key, allowed in dataset_values.RANGES.items()},
}


class EnoughError(Exception):
    """Ends a run that would take too long."""


def numeric_keys(message=RunSpec.DESCRIPTOR, prefix=""):
    for field in message.fields:
        if field.message_type and prefix + field.name not in ("validation.datasets", "validation.prompt_library"):
            yield from numeric_keys(field.message_type, f"{prefix}{field.name}{'[0]' * field.is_repeated}.")
        elif field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_INT64, field.CPPTYPE_DOUBLE):
            yield prefix + field.name, field


KEYS = dict(numeric_keys())


def edges_of(key):
    """The ends of the field's type, and of what the handshake allows."""
    allowed = [each for each in (LIMITS[key].low, LIMITS[key].high) if each != math.inf] if key in LIMITS else [1]
    if KEYS[key].cpp_type == FieldDescriptor.CPPTYPE_DOUBLE:
        return [*allowed, 5e-324, 1e-30, 1 - 1e-16, 1e30, sys.float_info.max, math.inf, math.nan, -1]
    bits = 31 if KEYS[key].cpp_type == FieldDescriptor.CPPTYPE_INT32 else 63
    return [*allowed, 0, -(2**bits), 2**bits - 1]


def any_value(key):
    edges = edges_of(key)
    whole = st.floats() if KEYS[key].cpp_type == FieldDescriptor.CPPTYPE_DOUBLE else st.integers(edges[-2], edges[-1])
    within = st.nothing()
    if key in LIMITS and KEYS[key].cpp_type == FieldDescriptor.CPPTYPE_DOUBLE:
        within = st.floats(LIMITS[key].low, min(LIMITS[key].high, sys.float_info.max))
    return within | st.sampled_from(edges) | whole


def spec_with(numbers, optimizer, make_spec, scorer):
    runs = [each for key in numbers for start, own in CONTEXTS.items() if key.startswith(start) for each in own]
    family = next((each.removeprefix("family=") for each in runs if each.startswith("family=")), "sd3")
    settings = [f"{key}={[value, value] if KEYS[key].is_repeated else value}" for key, value in numbers.items()]
    others = [each.format(scorer=scorer) for each in runs if not each.startswith("family=")]
    return make_spec("steps=2", f"optimizer.name={optimizer}", *others, *settings, family=family)


def outcome_of(call, *arguments, **options):
    try:
        return call(*arguments, **options), []
    except ProblemError as error:
        return None, error.problems


def assert_keeps_the_promise(spec, cache):
    for _ in range(MAX_ROUNDS_OF_FIXES):  # A later stage of the handshake speaks only once the one before has passed.
        accepted, problems = outcome_of(check, spec, cache)
        if accepted:
            break
        assert all(problem.overrides for problem in problems), problems
        spec = load_spec(spec, [each for problem in problems for each in problem.overrides])
    else:
        pytest.fail("the fixes never passed")
    validation = accepted.spec.validation
    drawn = len(validation.prompts) * validation.inference_steps * validation.images_per_prompt
    if accepted.spec.batch_size > 256 or drawn > 100:
        return  # Accepted, and minutes of work on a CPU.

    def stop(event):
        if event.HasField("step_done") and event.step > MAX_STEPS:
            raise EnoughError

    with tempfile.TemporaryDirectory() as folder, suppress(EnoughError):
        exported, problems = outcome_of(train, spec, Path(folder), cache=cache, on_event=stop)
        assert {problem.code for problem in problems} <= NAMED_FAILURES, problems
        weights = load_file(exported / "pytorch_lora_weights.safetensors") if exported else {}
        assert all(each.isfinite().all() for each in weights.values())


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


SOME_KEYS = st.lists(st.sampled_from(sorted(set(KEYS) - {"processes"})), min_size=1, max_size=4, unique=True)


@settings(max_examples=25)
@given(
    numbers=SOME_KEYS.flatmap(lambda keys: st.fixed_dictionaries({key: any_value(key) for key in keys})),
    optimizer=st.sampled_from(OPTIMIZERS),
)
def test_any_numbers_are_refused_with_a_fix_or_train(numbers, optimizer, make_spec, scorer, cache):
    assert_keeps_the_promise(spec_with(numbers, optimizer, make_spec, scorer), cache)


@pytest.mark.full
@pytest.mark.parametrize("key", sorted(set(KEYS) - {"processes"}))
def test_every_edge_of_every_key(key, make_spec, scorer, cache):
    for optimizer in OPTIMIZERS if key.startswith(("optimizer.", "lora.plus_ratio", "lora.text")) else ["adamw"]:
        for value in edges_of(key):
            assert_keeps_the_promise(spec_with({key: value}, optimizer, make_spec, scorer), cache)


@pytest.mark.parametrize(
    "overrides",
    [
        ["steps=null", "epochs=100000", "datasets[0].repeats=10000"],
        ["lora.alpha=1e300"],
        ["datasets[0].max_skipped=-1"],
        ["optimizer={learning_rate: 1e39, min_learning_rate: 0.01, schedule: linear}"],
        ["validation.split=7", "gates.min_improvement=-1"],
        [f"processes={2**31 - 1}"],
    ],
)
def test_these_are_refused_and_their_first_fix_passes(overrides, make_spec, cache):
    with pytest.raises(ProblemError) as raised:
        check(make_spec(*overrides), cache)

    assert check(
        make_spec(*overrides, *(each for problem in raised.value.problems for each in problem.overrides)), cache
    )
