"""LoRA+ and the text encoders' own learning rate."""

import pytest
import torch
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file

from tests.support.problems import problem_of
from tests.support.steps import prepare_run
from tunerd_proto.v1 import OptimizerSpec
from tunerd_trainer.core.choices import OPTIMIZERS
from tunerd_trainer.engine.optimizers import build_optimizer, set_learning_rates
from tunerd_trainer.engine.step import compute_gradient, optimizer_step
from tunerd_trainer.library import check, train
from tunerd_trainer.run.checkpoints.snapshot import restore_optimizer, restore_weights, snapshot_of

WITH_GROUP_RATES = [name for name, facts in OPTIMIZERS.items() if facts.has_group_rates]
TEXT = "lora.text_encoders=true"


def test_lora_plus_is_pefts(make_spec, tmp_path):
    prepared = prepare_run(make_spec("lora.plus_ratio=16", "optimizer.max_grad_norm=0"), tmp_path)
    state, twin = prepared.load_state(), prepared.load_state()
    stock = create_loraplus_optimizer(
        twin.modules.denoiser, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=16, loraplus_weight_decay=0.01, fused=True
    )

    for step in range(3):
        optimizer_step(state, batch := prepared.batch(step), 1e-3)
        compute_gradient(twin, batch)
        stock.step()

    torch.testing.assert_close(state.parameters, twin.parameters)


def test_four_rates_follow_the_warm_up_and_the_updates_as_in_a_plain_loop(make_spec, tmp_path):
    settings = (TEXT, "lora.plus_ratio=4", "optimizer.warmup_steps=2", "optimizer.max_grad_norm=0")
    peaks = [(1e-3, 3e-4), (1e-3, 3e-4), (2e-3, 3e-4), (2e-3, 5e-3), (4e-3, None)]
    specs = [
        make_spec(
            *settings,
            f"steps={step + 1}",
            f"optimizer.learning_rate={peak}",
            f"lora.text_learning_rate={text_peak or 'null'}",
            family="sd",
        )
        for step, (peak, text_peak) in enumerate(peaks)
    ]
    for spec in specs[1:]:
        train(spec, tmp_path)

    prepared = prepare_run(specs[-1], tmp_path)
    plain = prepared.load_state()
    stock = torch.optim.AdamW([{"params": [each]} for each in plain.parameters.values()], weight_decay=0.01, fused=True)
    for step, (peak, text_peak) in enumerate(peaks):
        for name, group in zip(plain.parameters, stock.param_groups, strict=True):
            own_peak = (text_peak or peak) if name.startswith("text_encoder") else peak
            group["lr"] = own_peak * min(1, (step + 1) / 2) * (4 if "lora_B" in name else 1)
        compute_gradient(plain, prepared.batch(step))
        stock.step()
    saved = load_file(prepared.folder.checkpoint(5) / "weights.safetensors")
    torch.testing.assert_close(saved, {name: each.detach() for name, each in plain.parameters.items()})
    assert all(each.any() for name, each in saved.items() if name.startswith("text_encoder"))


def test_the_fix_for_a_run_that_its_text_rate_ruined_works(make_spec, tmp_path):
    settings = (TEXT, "lora.text_learning_rate=1e30", "steps=8", "checkpoint.every=1")

    problem = problem_of(train, make_spec(*settings, family="sd"), tmp_path)

    assert problem.code == "NOT_FINITE"
    exported = train(make_spec(*settings, *problem.overrides, family="sd"), tmp_path)
    assert all(each.abs().max() < 100 for each in load_file(exported / "pytorch_lora_weights.safetensors").values())


@pytest.mark.parametrize("name", WITH_GROUP_RATES)
@pytest.mark.full_unless(name=[name for name in WITH_GROUP_RATES if "torchao" not in name])
def test_each_group_trains_as_it_would_in_an_optimizer_of_its_own(name):
    torch.manual_seed(0)
    spec, start = OptimizerSpec(name=name, learning_rate=1, betas=(0.9, 0.99), weight_decay=0.1), torch.randn(3, 64, 64)
    grouped, apart = ([torch.nn.Parameter(each.clone()) for each in start] for _ in range(2))
    optimizer = build_optimizer(spec, *([weight] for weight in grouped))
    own_optimizers = [build_optimizer(spec, [weight]) for weight in apart]

    for rate in (1e-3, 2e-3, 1e-3):
        set_learning_rates(optimizer, rates := [rate, 16 * rate, rate])
        for one, other, own, own_rate in zip(grouped[:2], apart, own_optimizers, rates, strict=False):
            one.grad = torch.randn(64, 64)  # The third group gets no gradient.
            other.grad = one.grad.clone()
            set_learning_rates(own, [own_rate])
            own.step()
        optimizer.step()

    torch.testing.assert_close(grouped, apart)
    assert (grouped[1] - start[1]).norm() > 10 * (grouped[0] - start[0]).norm() > 0


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_a_fork_with_another_ratio_keeps_the_optimizers_state(before, after, make_spec, tmp_path):
    optimizer = "optimizer.name=adamw-bf16"  # It counts its steps in its groups.
    parent, fork = (
        prepare_run(make_spec(optimizer, f"lora.plus_ratio={ratio}"), tmp_path / str(ratio))
        for ratio in (before, after)
    )
    states, batch = (parent.load_state(), fork.load_state()), parent.batch()
    for _ in range(2):
        optimizer_step(states[0], batch, 1e-3)
    saved = snapshot_of(states[0]).copied()

    restore_weights(states[1].weights, saved.weights.__getitem__)
    restore_optimizer(states[1], saved.values, saved.optimizer_tensors.__getitem__)

    start = {key: each.clone() for key, each in states[0].parameters.items()}
    for state in states:
        optimizer_step(state, batch, 1e-3)
    for key, weight in start.items():
        in_parent, in_fork = (state.parameters[key] - weight for state in states)
        ratio = after / before if "lora_B" in key else 1
        torch.testing.assert_close(in_fork, ratio * in_parent, rtol=0, atol=1e-6)


@pytest.mark.parametrize("settings", [["lora.plus_ratio=16"], [TEXT, "lora.text_learning_rate=0.5"]], ids=str)
def test_prodigy_is_refused_a_second_rate_and_both_fixes_pass(settings, make_spec, tmp_path):
    settings = ["optimizer={name: prodigy, learning_rate: 1}", *settings]

    problem = problem_of(check, make_spec(*settings, family="sd"), tmp_path)

    assert problem.field == settings[-1].partition("=")[0]
    for fix in problem.fix.split(", or "):
        assert check(make_spec(*settings, *fix.replace("--set ", "").split(), family="sd"), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [["lora.text_learning_rate=1e-5"], ["method=lokr", "lora.plus_ratio=16"], ["optimizer.rewarm_steps=5"]],
    ids=str,
)
def test_a_rate_that_nothing_uses_gets_a_warning(settings, make_spec, tmp_path):
    (warning,) = check(make_spec(*settings), tmp_path).warnings

    assert (warning.code, warning.field) == ("NO_EFFECT", settings[-1].partition("=")[0])
