"""The objectives and schedules against diffusers' own."""

import math
from collections import Counter

import diffusers
import numpy as np
import pytest
import torch
from diffusers.optimization import get_polynomial_decay_schedule_with_warmup, get_scheduler
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_snr

from tunerd_proto.v1.spec_pb2 import ObjectiveSpec, OptimizerSpec
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.models.family_facts import Flow
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.objectives import Diffusion, FlowMatching, with_offset
from tunerd_trainer.spec.schedules import learning_rate

CLEAN, NOISE = np.random.default_rng(0).standard_normal((2, 4, 64, 96), dtype=np.float32)
SPECK = CLEAN[:1, :1, :1]
SD_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def quantiles(count):
    return [(band + 0.5) / count for band in range(count)]


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_diffusion_matches_the_ddpm_scheduler(prediction):
    scheduler = diffusers.DDPMScheduler(**SD_SCHEDULE, prediction_type=prediction)
    for band in range(20):
        example = Diffusion(scheduler.config, ObjectiveSpec()).add_noise(CLEAN, NOISE, (band + 0.5) / 20)

        arguments = (torch.from_numpy(CLEAN)[None], torch.from_numpy(NOISE)[None], torch.tensor([example.timestep]))
        target = arguments[1] if prediction == "epsilon" else scheduler.get_velocity(*arguments)
        torch.testing.assert_close(torch.from_numpy(example.noisy), scheduler.add_noise(*arguments)[0])
        torch.testing.assert_close(torch.from_numpy(example.target), target[0])


@pytest.mark.parametrize("dynamic", [False, True])
def test_flow_times_are_shifted_as_the_sampler_shifts_them_and_the_target_leads_home(dynamic):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=dynamic)
    for band in range(20):
        example = FlowMatching(scheduler.config, ObjectiveSpec(), Flow(), token_side=2).add_noise(
            CLEAN, NOISE, (band + 0.5) / 20
        )

        logit_normal = torch.special.ndtri(torch.tensor((band + 0.5) / 20)).sigmoid().item()
        scheduler.set_timesteps(sigmas=[logit_normal], mu=calculate_shift(32 * 48))
        assert example.timestep == pytest.approx(scheduler.timesteps[0].item(), rel=1e-5)
        home = scheduler.step(torch.from_numpy(example.target), scheduler.timesteps[0], torch.from_numpy(example.noisy))
        torch.testing.assert_close(home.prev_sample, torch.from_numpy(CLEAN))


@pytest.mark.parametrize("prediction", ["epsilon", "v"])
def test_min_snr_weights_are_those_of_diffusers_training_scripts(prediction):
    objective = Diffusion(SD_SCHEDULE, ObjectiveSpec(prediction=prediction, min_snr_gamma=5))

    weights = [objective.add_noise(CLEAN, NOISE, quantile).weight for quantile in quantiles(1000)]

    snr = compute_snr(diffusers.DDPMScheduler(**SD_SCHEDULE), torch.arange(1000))
    assert weights == pytest.approx((snr.clamp(max=5) / (snr + (prediction == "v"))).tolist(), rel=1e-3)


def test_at_zero_terminal_snr_the_last_timestep_is_pure_noise_and_its_weight_is_finite():
    objective = Diffusion(SD_SCHEDULE, ObjectiveSpec(prediction="v", zero_terminal_snr=True, min_snr_gamma=5))

    first, middle, last = (objective.add_noise(CLEAN, 0 * NOISE, quantile) for quantile in (0, 0.5, 0.9999))

    root = diffusers.DDPMScheduler(**SD_SCHEDULE).alphas_cumprod.sqrt().numpy()
    rescaled = (root - root[-1]) * root[0] / (root[0] - root[-1])  # Algorithm 1 of Lin et al., 2023.
    for example in (first, middle, last):
        np.testing.assert_allclose(example.noisy, rescaled[example.timestep] * CLEAN, atol=1e-5)
    assert (last.timestep, last.weight, last.noisy.any()) == (999, 0, False)
    np.testing.assert_array_equal(last.target, -CLEAN)


@pytest.mark.parametrize(
    ("bias", "favoured"),
    [
        ({"strategy": "earlier", "portion": 0.25}, range(250)),
        ({"strategy": "later", "portion": 0.1}, range(900, 1000)),
        ({"strategy": "range", "begin": 200, "end": 500}, range(200, 500)),
    ],
)
def test_a_bias_makes_its_timesteps_so_many_times_as_likely(bias, favoured):
    objective = Diffusion(SD_SCHEDULE, ObjectiveSpec(timestep_bias=bias | {"multiplier": 3}))

    drawn = Counter(objective.add_noise(SPECK, SPECK, each).timestep for each in quantiles(1000 + 2 * len(favoured)))

    assert drawn == {timestep: 3 if timestep in favoured else 1 for timestep in range(1000)}


def test_offset_noise_moves_whole_channels_as_often_as_asked():
    spec, random = ObjectiveSpec(noise_offset=0.1, noise_offset_probability=0.25), np.random.default_rng(0)

    offsets = np.stack([with_offset(np.zeros((4, 2, 2), np.float32), spec, random) for _ in range(8000)])

    moved = offsets[offsets.any(axis=(1, 2, 3))]
    assert not np.ptp(offsets, axis=(2, 3)).any()
    assert len(moved) == pytest.approx(2000, rel=0.06)
    np.testing.assert_allclose(np.cov(moved[:, :, 0, 0].T), 0.01 * np.eye(4), atol=0.001)


@pytest.mark.parametrize(
    ("settings", "shift"),
    [
        ({"time_sampling": "uniform", "shift": "1"}, 1),
        ({"time_sampling": "logit-normal", "logit_mean": 0.5, "logit_std": 2, "shift": "1.5"}, 1.5),
        ({"time_sampling": "logit-normal", "shift": "resolution"}, math.exp(calculate_shift(32 * 48))),
    ],
)
def test_flow_times_are_distributed_as_diffusers_draws_and_shifts_them(settings, shift):
    objective, scheme = (
        FlowMatching({"shift": 3}, ObjectiveSpec(**settings), Flow(), token_side=2),
        settings["time_sampling"],
    )

    ours = [objective.time(quantile, 64, 96) for quantile in quantiles(50)]

    shape, random = (settings.get("logit_mean", 0), settings.get("logit_std", 1)), torch.Generator().manual_seed(0)
    drawn = compute_density_for_timestep_sampling(scheme.replace("-", "_"), 200_000, *shape, generator=random)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(sigmas=np.quantile(drawn, quantiles(50)).tolist())
    assert ours == pytest.approx(scheduler.sigmas[:-1].tolist(), abs=0.006)


def test_f_lites_times_are_a_tenth_uniform_and_its_target_points_to_the_image(make_spec):
    model = BaseModel(check_rules(make_spec(family="f-lite"), describe_machine()).recipe)
    objective, random = model.family.objective(ObjectiveSpec()), np.random.default_rng(0)

    ours = [objective.time(quantile, 64, 96) for quantile in quantiles(2000)]

    alpha, normal = 2 * math.sqrt(64 * 96 / 64**2), 1 / (1 + np.exp(-random.standard_normal(180_000)))
    theirs = [*(normal * alpha / (1 + (alpha - 1) * normal)), *random.random(20_000)]
    np.testing.assert_allclose(np.quantile(ours, quantiles(20)), np.quantile(theirs, quantiles(20)), atol=0.006)
    np.testing.assert_array_equal(objective.add_noise(CLEAN, NOISE, 0.5).target, CLEAN - NOISE)


@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "cosine-with-restarts", "polynomial"])
def test_schedules_match_diffusers_but_waste_no_step_at_zero(name):
    spec = OptimizerSpec(learning_rate=0.1, schedule=name, warmup_steps=5, cycles=3, power=1.5)
    theirs = "constant_with_warmup" if name == "constant" else name.replace("-", "_")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    (share,) = get_scheduler(
        theirs, optimizer, num_warmup_steps=5, num_training_steps=40, num_cycles=3, power=1.5
    ).lr_lambdas

    rates = [learning_rate(spec, step, 40) for step in range(40)]

    # diffusers' polynomial ends at 1e-7, not at 0.
    assert rates == pytest.approx([0.1 * share(step + 1 if step < 5 else step) for step in range(40)], abs=2e-7)


def test_the_sine_schedule_swings_about_half_the_peak():
    spec = OptimizerSpec(learning_rate=1, schedule="sine", warmup_steps=2, cycles=2)

    rates = [learning_rate(spec, step, 10) for step in range(10)]

    assert rates == pytest.approx([0.25, 0.5, *[0.5, 1, 0.5, 0] * 2])


def test_a_schedule_falls_to_the_least_rate_as_diffusers_polynomial_does():
    spec = OptimizerSpec(learning_rate=0.1, min_learning_rate=0.02, schedule="polynomial", power=0.8)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    (share,) = get_polynomial_decay_schedule_with_warmup(optimizer, 0, 40, lr_end=0.02, power=0.8).lr_lambdas

    assert [learning_rate(spec, step, 40) for step in range(40)] == pytest.approx([0.1 * share(n) for n in range(40)])
