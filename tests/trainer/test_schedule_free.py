"""Schedule-free AdamW against its paper's equations, and its average as a run's result."""

import pytest
import torch
from diffusers.training_utils import EMAModel
from safetensors.torch import load_file

from tests.support.problems import problem_of
from tests.support.resuming import interrupt, last_state
from tests.support.steps import prepare_run
from tunerd_trainer.engine.schedule_free import AVERAGE, ScheduleFreeAdamW
from tunerd_trainer.engine.step import compute_gradient, optimizer_step
from tunerd_trainer.library import check, train
from tunerd_trainer.run.checkpoints.format import restore
from tunerd_trainer.run.checkpoints.snapshot import snapshot_of

NAME = "optimizer.name=adamw-schedule-free"
SETTINGS = ("optimizer={learning_rate: 1e-2, warmup_steps: 2, max_grad_norm: 0}", NAME, "steps=7")


class Paper:
    """The three sequences, each stored, in float64."""

    def __init__(self, start, beta1=0.9, beta2=0.999, decay=0.01):
        self.x = self.y = self.z = start.detach().double()
        self.beta1, self.beta2, self.decay, self.v, self.rates, self.weights = beta1, beta2, decay, 0, [], []

    def step(self, gradient, rate):
        self.rates.append(rate)
        self.weights.append(max(self.rates) ** 2)
        self.v = self.beta2 * self.v + (1 - self.beta2) * gradient.double() ** 2
        corrected = self.v / (1 - self.beta2 ** len(self.rates))
        self.z = self.z - rate * (gradient / (corrected.sqrt() + 1e-8) + self.decay * self.y)
        c = self.weights[-1] / sum(self.weights)
        self.x = (1 - c) * self.x + c * self.z
        self.y = (1 - self.beta1) * self.z + self.beta1 * self.x


@pytest.mark.parametrize("beta1", [0, 0.9, 0.98])
def test_the_steps_are_the_papers_through_a_warm_up_and_a_lowered_rate(beta1):
    torch.manual_seed(0)
    weights, target = [torch.nn.Parameter(torch.randn(5)) for _ in range(40)], torch.randn(5)
    optimizer = ScheduleFreeAdamW(weights, lr=1, betas=(beta1, 0.99), weight_decay=0.1)
    paper = Paper(torch.stack(weights), beta1, 0.99, 0.1)

    for rate in [0.01, 0.02, 0.03, *[0.04] * 30, *[0.004] * 30]:
        noise = torch.randn(40, 5)
        for weight, own in zip(weights, noise, strict=True):
            weight.grad = weight.detach() - target + own
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        paper.step(paper.y - target + noise, rate)

    averages = [optimizer.state[weight][AVERAGE] for weight in weights]
    torch.testing.assert_close(torch.stack(weights).double(), paper.y, rtol=0, atol=1e-4)
    torch.testing.assert_close(torch.stack(averages).double(), paper.x, rtol=0, atol=1e-4)


def test_a_run_validates_and_exports_the_average(make_spec, other_images, tmp_path):
    spec, events = make_spec(*SETTINGS, "method=full", f"validation.datasets=[{other_images}]"), []
    prepared = prepare_run(spec, tmp_path)
    state = prepared.load_state()
    papers = {name: Paper(weight) for name, weight in state.parameters.items()}
    for step in range(7):
        compute_gradient(state, prepared.batch(step))
        for name, weight in state.parameters.items():
            if weight.grad is not None:
                papers[name].step(weight.grad, 1e-2 * min(1, (step + 1) / 2))
        optimizer_step(state, prepared.batch(step), 1e-2 * min(1, (step + 1) / 2))

    exported = train(spec, tmp_path, on_event=events.append)

    weights = load_file(exported / "transformer" / "diffusion_pytorch_model.safetensors")
    assert max((weights[name] - paper.x).abs().max() for name, paper in papers.items()) < 1e-5
    assert max((weights[name] - paper.y).abs().max() for name, paper in papers.items()) > 1e-3
    as_base = make_spec(f"model.path={exported}", "steps=1", f"validation.datasets=[{other_images}]")
    train(as_base, tmp_path / "next", on_event=events.append)
    _, at_the_end, of_the_export, _ = (event.validation.loss for event in events if event.HasField("validation"))
    assert at_the_end == pytest.approx(of_the_export, rel=1e-6)


def test_validations_and_a_kill_change_no_bit(make_spec, other_images, tmp_path):
    settings = (*SETTINGS, "checkpoint.every=2", "lora.plus_ratio=4")
    watched = make_spec(*settings, f"validation.datasets=[{other_images}]", "validation.every=1")
    train(make_spec(*settings), tmp_path / "plain")
    interrupt(watched, tmp_path / "watched", 5)

    train(watched, tmp_path / "watched")

    assert last_state(tmp_path / "watched") == last_state(tmp_path / "plain") != {}
    kept = tmp_path / "watched" / "weights" / "step-000007" / "weights.safetensors"
    assert kept.read_bytes() == last_state(tmp_path / "plain")["weights.safetensors"]


@pytest.mark.parametrize("ema", [(), ("ema.decay=0.5",)], ids=str)
def test_a_checkpoint_in_the_middle_of_a_validation_is_the_usual_one(ema, make_spec, tmp_path):
    prepared = prepare_run(make_spec(*SETTINGS, *ema), tmp_path)
    state = prepared.load_state()
    for step in range(3):
        optimizer_step(state, prepared.batch(step), 1e-2)
    usual = snapshot_of(state).copied()

    with state.evaluating():
        during = snapshot_of(state).copied()

    torch.testing.assert_close(during.tensors, usual.tensors, rtol=0, atol=0)


def test_an_ema_follows_the_average(make_spec, tmp_path):
    prepared = prepare_run(make_spec(*SETTINGS, "ema.decay=0.5"), tmp_path)
    state, batch = prepared.load_state(), prepared.batch()
    stock = EMAModel(state.parameters.values(), decay=0.5)

    for _ in range(6):
        optimizer_step(state, batch, 1e-2)
        stock.step([each.clone().requires_grad_() for each in state.weights.values()])

    with state.evaluating():
        torch.testing.assert_close(list(state.parameters.values()), stock.shadow_params)


def test_another_optimizer_goes_on_from_the_result(make_spec, tmp_path):
    exported = load_file(train(make_spec(*SETTINGS), tmp_path / "parent") / "pytorch_lora_weights.safetensors")
    parent = prepare_run(make_spec(*SETTINGS), tmp_path / "parent")
    state = prepare_run(make_spec(), tmp_path / "fork").load_state()

    restore(state, parent.folder, 7, parent.reporter)

    assert sorted(each.abs().max() for each in state.parameters.values()) == sorted(
        each.abs().max() for each in exported.values() if each.ndim
    )


def test_bf16_weights_are_refused_with_a_fix_that_passes(make_spec, tmp_path):
    problem = problem_of(check, make_spec(NAME, "precision=pure-bf16"), tmp_path)

    assert problem.code == "BF16_WEIGHTS_FREEZE"
    assert check(make_spec(NAME, "precision=pure-bf16", *problem.overrides), tmp_path)
