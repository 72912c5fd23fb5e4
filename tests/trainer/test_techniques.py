"""The techniques as a run applies them. test_objectives.py has their formulas."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.training_utils import EMAModel, compute_snr
from PIL import Image
from safetensors.torch import load_file

from tests.support.data import write_images
from tests.support.problems import problem_of
from tests.support.steps import prepare_run
from tests.support.stock import stock_pipeline
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.library import check, train
from tunerd_trainer.run.checkpoints.snapshot import snapshot_of

FAST = "optimizer.learning_rate=1e-2"


def loss_and_errors(prepared):
    """The first step's loss, and each sample's timestep and errors."""
    state, batch = prepared.load_state(), prepared.batch()
    ones = [one for microbatch in batch for one in microbatch.split(1)]
    errors = [prepared.model.family.denoise(state.modules, one.inputs) - one.targets for one in ones]
    return optimizer_step(state, batch, 0).loss, torch.cat([one.inputs.timesteps for one in ones]).long(), errors


def test_a_step_weighs_each_samples_huber_loss_by_min_snr(models, make_spec, tmp_path):
    objective = "objective={prediction: v, min_snr_gamma: 5, loss: huber, huber_delta: 0.2}"

    loss, timesteps, errors = loss_and_errors(prepare_run(make_spec(objective, "batch_size=6", family="sd"), tmp_path))

    snr = compute_snr(diffusers.DDPMScheduler.from_pretrained(models["sd"] / "scheduler"), timesteps)
    huber = torch.stack([(2 * 0.2 * ((each**2 + 0.2**2).sqrt() - 0.2)).mean() for each in errors])
    assert loss == pytest.approx((huber * snr.clamp(max=5) / (snr + 1)).mean().item(), rel=1e-4)


def test_offset_noise_adds_one_number_to_each_channel_of_the_noise(make_spec, tmp_path):
    plain, offset = (
        prepare_run(make_spec(f"objective.noise_offset={size}", family="sd"), tmp_path / size).batch()[0].targets
        for size in ("0", "0.5")
    )

    assert (offset - plain).std(dim=(2, 3)).max() < 1e-6 < 0.1 < (offset - plain).std()


def test_class_images_are_half_the_samples_and_their_loss_has_its_own_weight(make_spec, tmp_path):
    subject = f"{{path: {write_images(tmp_path / 'subject', [(32, 32)] * 2)}, caption: a red fox}}"
    others = f"{{path: {write_images(tmp_path / 'class', [(32, 32)] * 6, 1)}, caption: a fox, prior_preservation: 0.5}}"
    settings = (f"datasets=[{subject}, {others}]", "datasets[0].resolution=32", "datasets[1].resolution=32")
    prepared = prepare_run(make_spec(*settings, "batch_size=12", "caption_dropout=0"), tmp_path)

    loss, _, errors = loss_and_errors(prepared)

    texts = torch.cat([each.inputs.text["prompt_embeds"] for each in prepared.batch()])
    is_class = (texts == read_entry(prepared.cache.text("a fox"))["prompt_embeds"]).all(dim=(1, 2))
    squared = torch.stack([each.square().mean() for each in errors])
    assert is_class.sum() == 6
    # DreamBooth's loss, halved, since it is a mean over both kinds.
    assert 2 * loss == pytest.approx((squared[~is_class].mean() + 0.5 * squared[is_class].mean()).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "override", "code"),
    [
        ("flux", "objective.prediction=v", "WRONG_OBJECTIVE"),
        ("sd3", "objective.min_snr_gamma=5", "WRONG_OBJECTIVE"),
        ("f-lite", "objective.zero_terminal_snr=true", "WRONG_OBJECTIVE"),
        ("sd3", "objective.timestep_bias.strategy=later", "WRONG_OBJECTIVE"),
        ("sdxl", "objective.shift=3", "WRONG_OBJECTIVE"),
        ("pixart-sigma", "objective.time_sampling=uniform", "WRONG_OBJECTIVE"),
        ("sd", "objective.zero_terminal_snr=true", "WRONG_OBJECTIVE"),
        ("sd", "objective.timestep_bias={strategy: range, begin: 900, end: 1200}", "OUT_OF_RANGE"),
        ("sd", "objective.timestep_bias.multiplier=3", "REQUIRED"),
        ("sd3", "objective.shift=0", "UNKNOWN_VALUE"),
        ("deepfloyd-if", "compile=always", "CANNOT_COMPILE"),
        ("sd3", "ema.decay=1", "OUT_OF_RANGE"),
        ("sd3", "datasets[0].prior_preservation=1", "OUT_OF_RANGE"),
    ],
)
def test_a_technique_that_does_not_fit_is_refused_with_a_fix_that_passes(family, override, code, make_spec, tmp_path):
    problem = problem_of(check, make_spec(override, family=family), tmp_path)

    assert problem.code == code
    assert check(make_spec(override, *problem.overrides, family=family), tmp_path).family == family


@pytest.mark.parametrize("settings", [(), ("precision=pure-bf16", "optimizer.name=adamw-bf16")], ids=str)
def test_the_ema_is_that_of_diffusers_ema_model(settings, make_spec, tmp_path):
    prepared = prepare_run(make_spec("ema.decay=0.5", *settings), tmp_path)
    state, batch = prepared.load_state(), prepared.batch()
    stock = EMAModel([weight.float() for weight in state.parameters.values()], decay=0.5)

    for _ in range(12):
        optimizer_step(state, batch, 1e-2)
        stock.step([weight.float() for weight in state.parameters.values()])

    torch.testing.assert_close(list(state.ema.tensors.values()), stock.shadow_params)


def test_the_ema_is_validated_exported_and_resumed_and_changes_no_weight(make_spec, tmp_path):
    settings = ("method=full", FAST, "steps=12", "checkpoint.every=6", "validation={prompts: a fox, every: 3}")
    spec = make_spec(*settings, "validation.inference_steps=2", "ema.decay=0.9", family="sd")
    plain = train(make_spec(*settings, "validation=null", family="sd"), tmp_path / "plain")
    exported, last = train(spec, tmp_path / "run"), tmp_path / "run" / "checkpoints" / "step-000012"
    unbroken = {path.name: path.read_bytes() for path in last.glob("*.safetensors")}
    shutil.rmtree(last)

    train(spec, tmp_path / "run")

    assert {path.name: path.read_bytes() for path in last.glob("*.safetensors")} == unbroken
    assert unbroken["weights.safetensors"] == (plain / "unet" / "diffusion_pytorch_model.safetensors").read_bytes()
    drawn = np.asarray(Image.open(tmp_path / "run" / "validations" / "step-000012" / "00-a-fox.png"), dtype=int)
    average, weights = (
        stock_pipeline(folder)("a fox", num_inference_steps=2, generator=torch.Generator().manual_seed(42)).images[0]
        for folder in (exported, plain)
    )
    assert np.abs(drawn - average).max() <= 1 < np.abs(drawn - weights).max()


def test_a_checkpoint_taken_during_a_validation_holds_the_weights_and_not_their_ema(make_spec, tmp_path):
    prepared = prepare_run(make_spec("ema.decay=0.9"), tmp_path)
    state = prepared.load_state()
    for _ in range(3):
        optimizer_step(state, prepared.batch(), 1e-2)
    before = snapshot_of(state).copied().tensors

    with state.evaluating():
        during = snapshot_of(state).copied().tensors
        torch.testing.assert_close(state.parameters, state.ema.tensors, rtol=0, atol=0)

    torch.testing.assert_close(during, before, rtol=0, atol=0)


def test_dropout_changes_the_training_and_resumes_exactly(make_spec, other_images, tmp_path):
    settings, events = (f"validation.datasets=[{other_images}]", "checkpoint.every=2", "lora.targets=[to_q]", FAST), []
    spec, name = make_spec(*settings, "lora.dropout=0.5"), "pytorch_lora_weights.safetensors"
    plain, dropped = (
        load_file(train(*each) / name) for each in ((make_spec(*settings), tmp_path / "plain"), (spec, tmp_path))
    )
    shutil.rmtree(tmp_path / "checkpoints" / "step-000004")
    first = prepare_run(spec, tmp_path).folder.scores()[4].loss

    resumed = load_file(train(spec, tmp_path, on_event=events.append) / name)

    torch.testing.assert_close(resumed, dropped, rtol=0, atol=0)
    assert not any(map(torch.equal, plain.values(), dropped.values()))
    assert [event.validation.loss for event in events if event.HasField("validation")] == [first]
