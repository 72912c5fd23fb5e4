"""The combinations that cannot work, as a table over the spec and the facts about the machine."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from tunerd_proto.v1 import Device, Machine, Problem, RunSpec, Support
from tunerd_trainer.core.choices import OPTIMIZERS, QUANTIZATIONS, WEIGHT_ONLY
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.values import CHOICES

OPTIMIZER, PRECISION = "optimizer.name", "precision"
QUANTIZATION, TEXT = "model.quantization", "model.text_quantization"
OFFLOAD, SHARDED, COMPILED = {"model.offload": ["true"]}, {"sharding": ["always"]}, {"compile": ["always"]}
NO_OFFLOAD, AUTO_COMPILE = ("model.offload=false",), ("compile=auto",)
SWITCHES = dict.fromkeys(("tf32", "model.offload"), ("true", "false"))
FROZEN_BASE_METHODS = [name for name in CHOICES["method"] if name != "full"]
TORCHAO_OPTIMIZERS = ("adamw8bit-torchao", "adamw4bit-torchao")
FP8 = ("fp8-quanto", "fp8-torchao")

Settings = Mapping[str, str]


@dataclass(frozen=True)
class Rule:
    code: str
    when: Mapping[str, Collection[str]]  # Fires if each key has one of its values. The problem names the first key.
    why: str
    fixes: tuple[str, ...]  # The best first. Only those that break no other rule are offered.
    on: Callable[[Device, Machine], bool] = lambda device, machine: True

    def fires(self, settings: Settings, device: Device, machine: Machine) -> bool:
        return all(settings[key] in values for key, values in self.when.items()) and self.on(device, machine)


def _instead(key: str, *values: str) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for value in values)


def _library_rule(key: str, value: str, library: str, *others: str) -> Rule:
    why, fixes = f"it needs the {library} package, which is not installed", _instead(key, *others)
    return Rule("LIBRARY_MISSING", {key: [value]}, why, fixes, lambda _, machine: library not in machine.libraries)


def _on_mps(device: Device, machine: Machine) -> bool:
    return device.kind == "mps"


def _not_on_cuda(device: Device, machine: Machine) -> bool:
    return device.kind != "cuda"


def _lacks_int8_products(device: Device, machine: Machine) -> bool:
    return device.kind == "mps" or 0 < device.compute_capability < 75


def _lacks_compiler(device: Device, machine: Machine) -> bool:
    return not machine.compiler or (device.kind == "cuda" and "triton" not in machine.libraries)


SHARDING_RULES = tuple(
    Rule("CANNOT_SHARD", SHARDED | other, why, ("sharding=auto",))
    for other, why in (
        ({"processes": ["1"]}, "sharding needs at least two processes"),
        ({"method": FROZEN_BASE_METHODS}, "a frozen base model is not sharded; quantize or offload it instead"),
        (
            {"model.experts": ["both"]},
            "the processes would run different experts at once; train each in a run of its own",
        ),
        ({PRECISION: ["fp16"]}, "each process would have a loss scale of its own"),
        (
            {OPTIMIZER: [name for name, facts in OPTIMIZERS.items() if not facts.works_on_shards]},
            "only adamw, adamw-bf16, adamw-schedule-free and lion update weights elementwise, as shards need",
        ),
    )
)
COMPILER_RULES = (
    Rule("COMPILER_MISSING", COMPILED, "it needs a C++ compiler, and Triton for a GPU", AUTO_COMPILE, _lacks_compiler),
    Rule(
        "CANNOT_COMPILE",
        COMPILED,
        "the compiler needs a CPU, an AMD card, or an NVIDIA card of compute capability 8.0 or more",
        AUTO_COMPILE,
        lambda device, _: device.kind == "mps" or 0 < device.compute_capability < 80,
    ),
)

RULES = (
    Rule(
        "FULL_NEEDS_UNQUANTIZED",
        {QUANTIZATION: QUANTIZATIONS, "method": ["full"]},
        "quantized weights are frozen, and a full fine-tune must change them",
        ("method=lora", f"{QUANTIZATION}=none"),
    ),
    Rule(
        "BF16_WEIGHTS_FREEZE",
        {
            OPTIMIZER: [name for name, facts in OPTIMIZERS.items() if not facts.updates_bf16_weights],
            PRECISION: ["pure-bf16"],
        },
        "its small updates are rounded away on bf16 weights, which then stop learning",
        (f"{OPTIMIZER}=adamw-bf16", *_instead(PRECISION, "bf16", "fp32")),
    ),
    Rule(
        "NO_BF16",
        {PRECISION: ["bf16", "pure-bf16"]},
        "the device has no bfloat16 hardware",
        _instead(PRECISION, "fp16", "fp32"),
        on=lambda device, _: device.kind != "cpu" and not device.native_bf16,
    ),
    Rule(
        "NO_TF32",
        {"tf32": ["true"]},
        "only NVIDIA cards from compute capability 8.0 have TensorFloat-32",
        ("tf32=false",),
        on=lambda device, _: device.compute_capability < 80,
    ),
    *(
        Rule("NO_FP8", {key: FP8}, "Metal has no 8-bit float type", _instead(key, "int8-quanto", "none"), _on_mps)
        for key in (QUANTIZATION, TEXT)
    ),
    Rule(
        "NO_FP8",
        {QUANTIZATION: ["fp8-w8a8"]},
        "fp8 products need an NVIDIA card of compute capability 8.9 or more",
        _instead(QUANTIZATION, "int8-w8a8", "int8-quanto", "none"),
        on=lambda device, _: device.kind != "cpu" and device.compute_capability < 89,
    ),
    Rule(
        "NO_INT8",
        {QUANTIZATION: ["int8-w8a8"]},
        "int8 products need a CPU, an AMD card, or an NVIDIA card of compute capability 7.5 or more",
        _instead(QUANTIZATION, "int8-quanto", "none"),
        on=_lacks_int8_products,
    ),
    Rule(
        "OPTIMIZER_NOT_ON_MPS",
        {OPTIMIZER: [*TORCHAO_OPTIMIZERS, "adamw8bit-bnb"]},
        "its kernels do not run on Metal",
        _instead(OPTIMIZER, "lion", "adamw"),
        on=_on_mps,
    ),
    Rule(
        "COMPILER_MISSING",
        {OPTIMIZER: TORCHAO_OPTIMIZERS},
        "it compiles its update, which needs a C++ compiler, and Triton for a GPU",
        _instead(OPTIMIZER, "adamw8bit-bnb", "lion", "adamw"),
        on=_lacks_compiler,
    ),
    *SHARDING_RULES,
    *COMPILER_RULES,
    Rule("CANNOT_OFFLOAD", OFFLOAD | {"method": ["full"]}, "only frozen weights are offloaded", NO_OFFLOAD),
    Rule("CANNOT_OFFLOAD", OFFLOAD, "the device shares its memory with the host", NO_OFFLOAD, _not_on_cuda),
    *(
        _library_rule(OPTIMIZER, name, facts.library, "adamw8bit-torchao", "adamw", "lion")
        for name, facts in OPTIMIZERS.items()
    ),
    *(
        _library_rule(key, name, facts.library, "int4-quanto" if facts.bits < 8 else "int8-quanto", "none")
        for key in (QUANTIZATION, TEXT)
        for name, facts in QUANTIZATIONS.items()
        if name in WEIGHT_ONLY
    ),
)


def rule_problems(spec: RunSpec, device: Device, machine: Machine) -> Iterator[Problem]:
    """Applying the first fix of every problem together gives a spec that breaks no rule."""
    given = _settings(spec)
    fixed: Settings = given

    def firing(settings: Settings) -> set[int]:
        return {index for index, rule in enumerate(RULES) if rule.fires(settings, device, machine)}

    def resolves(index: int, fix: str, settings: Settings) -> bool:
        return firing(_with(settings, fix)) <= firing(settings) - {index}

    for index in sorted(firing(given)):
        rule = RULES[index]
        fixes = [fix for fix in rule.fixes if resolves(index, fix, given) and resolves(index, fix, fixed)]
        fixed = _with(fixed, fixes[0]) if fixes else fixed
        field, *others = rule.when
        where = "".join(f"with {key} {given[key]}" for key in others) or f"on {device.name or device.id}"
        reason = f"{given[field]} cannot work {where}: {rule.why}."
        yield fixable(rule.code, field, reason, *([each] for each in fixes[:2]))


def can_shard(spec: RunSpec) -> bool:
    return _passes(SHARDING_RULES, _settings(spec) | {"sharding": "always"}, Device(), Machine())


def allows(spec: RunSpec, override: str, device: Device, machine: Machine) -> bool:
    return _passes(RULES, _with(_settings(spec), override), device, machine)


def has_compiler(device: Device, machine: Machine) -> bool:
    return _passes(COMPILER_RULES, {"compile": "always"}, device, machine)


def support_matrix(machine: Machine) -> list[Support]:
    def gap(key: str, value: str, device: Device) -> str:
        alone = (rule for rule in RULES if list(rule.when) == [key] and rule.fires({key: value}, device, machine))
        return next((rule.why for rule in alone), "")

    first_of_kind = {device.kind: device for device in reversed(machine.devices)}
    return [
        Support(field=key, value=value, device=kind, gap=gap(key, value, device))
        for key, values in (CHOICES | SWITCHES).items()
        for value in values
        for kind, device in reversed(first_of_kind.items())
    ]


def conflicts() -> list[str]:
    return [
        " with ".join(f"{key} {', '.join(values)}" for key, values in rule.when.items()) + f": {rule.why}"
        for rule in RULES
        if len(rule.when) > 1
    ]


def _passes(rules: Sequence[Rule], settings: Settings, device: Device, machine: Machine) -> bool:
    return not any(rule.fires(settings, device, machine) for rule in rules)


def _settings(spec: RunSpec) -> dict[str, str]:
    return {key: str(attrgetter(key)(spec)).lower() for key in (*CHOICES, *SWITCHES, "processes", "model.experts")}


def _with(settings: Settings, override: str) -> Settings:
    key, _, value = override.partition("=")
    return {**settings, key: value}
