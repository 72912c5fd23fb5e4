"""The rules, for machines that this one is not."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunerd import load_spec
from tunerd_trainer.core.choices import OPTIMIZERS, QUANTIZATIONS
from tunerd_trainer.engine.optimizers import BUILDERS
from tunerd_trainer.hardware.known_devices import ASSUMABLE, assumed_machine
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.placement import PRECISIONS
from tunerd_trainer.models.methods import METHODS
from tunerd_trainer.models.weight_formats import PACKERS
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.spec.defaults import device_for, with_defaults
from tunerd_trainer.spec.rules import SWITCHES, rule_problems, support_matrix
from tunerd_trainer.spec.values import CHOICES

HERE = describe_machine()


def problems_on(machine, *overrides):
    spec = with_defaults(load_spec({}, overrides), machine, None)
    return list(rule_problems(spec, device_for(spec, machine), machine))


def test_every_choice_that_the_handshake_knows_is_built():
    assert (BUILDERS.keys(), PACKERS.keys()) == (OPTIMIZERS.keys(), QUANTIZATIONS.keys())
    assert (tuple(METHODS), tuple(PRECISIONS)) == (CHOICES["method"], CHOICES["precision"])


@pytest.mark.parametrize(
    ("device", "overrides", "code", "fix"),
    [
        (
            "m1",
            ["model.quantization=int8-quanto", "optimizer.name=adamw8bit-torchao"],
            "OPTIMIZER_NOT_ON_MPS",
            "--set optimizer.name=lion,",
        ),
        ("m1", ["precision=bf16"], "NO_BF16", "--set precision=fp16,"),
        ("m3", ["model.quantization=fp8-quanto"], "NO_FP8", "--set model.quantization=int8-quanto,"),
        ("m4", ["model.text_quantization=fp8-torchao"], "NO_FP8", "--set model.text_quantization=int8-quanto,"),
        ("t4", ["precision=bf16"], "NO_BF16", "--set precision=fp16,"),
        ("t4", ["compile=always"], "CANNOT_COMPILE", "--set compile=auto"),
        ("a100", ["model.quantization=fp8-w8a8"], "NO_FP8", "--set model.quantization=int8-w8a8,"),
        ("v100", ["model.quantization=int8-w8a8"], "NO_INT8", "--set model.quantization=int8-quanto,"),
        ("m4", ["model.offload=true"], "CANNOT_OFFLOAD", "--set model.offload=false"),
        ("h100", ["model.offload=true", "method=full"], "CANNOT_OFFLOAD", "--set model.offload=false"),
        *(
            ("h100", ["method=full", "processes=2", "sharding=always", other], "CANNOT_SHARD", "--set sharding=auto")
            for other in ("processes=1", "method=lora", "precision=fp16", "optimizer.name=prodigy")
        ),
        ("mi300x", ["tf32=true"], "NO_TF32", "--set tf32=false"),
        (
            "h100",
            ["method=full", "model.quantization=int8-quanto"],
            "FULL_NEEDS_UNQUANTIZED",
            "--set method=lora, or --set model.quantization=none",
        ),
        (
            "h100",
            ["precision=pure-bf16"],
            "BF16_WEIGHTS_FREEZE",
            "--set optimizer.name=adamw-bf16, or --set precision=bf16",
        ),
    ],
)
def test_what_fails_late_elsewhere_is_refused(device, overrides, code, fix):
    (problem,) = problems_on(assumed_machine(device, HERE), *overrides)

    assert problem.code == code
    assert problem.fix.startswith(fix)


@pytest.mark.parametrize(
    ("device", "overrides"),
    [
        ("m1", ["model.quantization=int8-quanto", "optimizer.name=lion"]),
        ("m3", ["precision=bf16"]),
        ("t4", ["precision=fp16", "optimizer.name=adamw-bf16"]),
        ("rtx3090", ["precision=pure-bf16", "optimizer.name=adamw8bit-torchao", "model.quantization=fp8-quanto"]),
    ],
)
def test_what_can_work_is_accepted(device, overrides):
    assert not problems_on(assumed_machine(device, HERE), *overrides)


@given(
    st.sampled_from(ASSUMABLE),
    st.fixed_dictionaries(
        {key: st.sampled_from(values) for key, values in (CHOICES | SWITCHES | {"processes": (1, 2)}).items()}
    ),
    st.sets(st.sampled_from(["bitsandbytes", "torchao", "optimum-quanto", "prodigyopt", "triton", "compiler"])),
)
def test_every_fix_solves_its_problem_and_together_they_pass(device, settings, lacking):
    machine = assumed_machine(device, HERE)
    for name in lacking:
        machine.ClearField(name) if name == "compiler" else machine.libraries.pop(name)
    overrides = [f"{key}={value}" for key, value in settings.items()]

    problems = problems_on(machine, *overrides)

    for problem in problems:
        for suggestion in problem.fix.split(", or "):
            assert len(problems_on(machine, *overrides, suggestion.removeprefix("--set "))) < len(problems)
    assert not problems_on(machine, *overrides, *itertools.chain(*(problem.overrides for problem in problems)))


def test_the_matrix_gives_the_reason_for_each_gap():
    machine = assumed_machine("t4", HERE)
    del machine.libraries["bitsandbytes"]

    gaps = {
        (each.field, each.value): each.gap for each in support_matrix(machine) if each.gap and each.device == "cuda"
    }

    assert {value for _, value in gaps} == {
        "bf16",
        "pure-bf16",
        "true",
        "nf4-bnb",
        "fp8-w8a8",
        "adamw8bit-bnb",
        "always",
    }
    assert "bitsandbytes" in gaps["optimizer.name", "adamw8bit-bnb"]


def test_an_assumed_device_takes_a_memory_size_and_an_unknown_one_lists_the_known():
    assert assumed_machine("A100-40G", HERE).devices[0].memory_bytes == pytest.approx(40 * 2**30, rel=0.03)
    with pytest.raises(ProblemError, match="Use one of t4, "):
        assumed_machine("voodoo2", HERE)
