import math
from dataclasses import replace

import pytest
import torch

from tests.support.data import write_images
from tests.support.steps import batch_of
from tunerd_trainer.library import prepare
from tunerd_trainer.models.blocks import blocks_of
from tunerd_trainer.training.passes import accumulate
from tunerd_trainer.training.step import Learner


def accumulated(learner, context, batch):
    return accumulate(learner.denoiser, context.model.family.denoise, batch, context.placement)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors if tensor is not None])


def gradient(learner):
    return flat(weight.grad for weight in learner.parameters.values())


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.full_unless(family=["flux", "pixart-sigma"])
def test_microbatches_of_any_size_give_the_gradient_of_the_mean_loss(family, method, make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32), (64, 32), (32, 32), (32, 32), (64, 32)])
    settings = (f"method={method}", f"datasets[0].path={data}", "batch_size=5")
    contexts = {
        size: prepare(
            make_spec(*settings, f"microbatch_size={size}", family=family), tmp_path / str(size), cache=tmp_path
        )
        for size in (1, 2, 5)
    }
    plain = Learner.load(contexts[1])
    losses = [
        (contexts[1].model.family.denoise(plain.denoiser, one.inputs) - one.targets).square().mean()
        for one in batch_of(contexts[1])
    ]
    torch.stack(losses).mean().backward()

    for size, shapes in {1: [1, 1, 1, 1, 1], 2: [1, 2, 2], 5: [2, 3]}.items():
        learner, batch = Learner.load(contexts[size]), batch_of(contexts[size])
        loss = accumulated(learner, contexts[size], batch)

        assert sorted(len(microbatch.targets) for microbatch in batch) == shapes
        assert loss.item() == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
        assert (gradient(learner) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()


@pytest.mark.full_unless(family=["sd3", "f-lite"])
def test_gradient_checkpointing_changes_no_bit(family, make_spec, tmp_path):
    gradients, calls = {}, {}
    for mode in ("always", "1", "never"):
        context = prepare(
            make_spec("method=full", f"gradient_checkpointing={mode}", family=family), tmp_path / mode, cache=tmp_path
        )
        learner = Learner.load(context)
        calls[mode] = seen = []
        for block in blocks_of(learner.denoiser):
            block.register_forward_pre_hook(lambda block, inputs, seen=seen: seen.append(block))
        accumulated(learner, context, batch_of(context)[:1])
        gradients[mode] = gradient(learner)

    assert torch.equal(gradients["always"], gradients["never"])
    assert torch.equal(gradients["1"], gradients["never"])
    assert len(calls["never"]) + 1 == len(calls["1"]) < len(calls["always"])


@pytest.mark.parametrize("limit", [0, 0.01])
def test_a_step_is_adamw_on_the_clipped_gradient(limit, make_spec, tmp_path):
    optimizer = f"optimizer={{max_grad_norm: {limit}, weight_decay: 0.5, betas: [0.8, 0.9]}}"
    context = prepare(make_spec("method=full", optimizer), tmp_path)
    twin, learner, batch = Learner.load(context), Learner.load(context), batch_of(context)
    accumulated(twin, context, batch)
    name = "proj_out.weight"
    norm = gradient(twin).norm().item()
    clipped = twin.parameters[name].grad * (limit / norm if limit else 1)

    report = learner.step(batch, 0.01)

    assert report.gradient_norm == pytest.approx(norm, rel=1e-4)
    assert norm > 0.01
    torch.testing.assert_close(
        learner.optimizer.state[learner.parameters[name]]["exp_avg"], 0.2 * clipped, rtol=1e-3, atol=0
    )
    expected = twin.parameters[name] * (1 - 0.01 * 0.5) - 0.01 * clipped / (clipped.abs() + 1e-8)
    torch.testing.assert_close(learner.parameters[name], expected)


def test_a_step_that_is_not_finite_changes_nothing(make_spec, tmp_path):
    context = prepare(make_spec(), tmp_path)
    learner, batch = Learner.load(context), batch_of(context)
    before = flat(learner.parameters.values())

    report = learner.step([replace(each, targets=each.targets * math.nan) for each in batch], 1e-3)

    assert report.skipped
    assert torch.equal(flat(learner.parameters.values()), before)
    assert not learner.optimizer.state
    assert not learner.step(batch, 1e-3).skipped


def test_an_fp16_overflow_lowers_the_scale_and_loses_no_batch(make_spec, tmp_path):
    context = prepare(make_spec("precision=fp16"), tmp_path)
    learner = Learner.load(context)
    learner.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)

    report = learner.step(batch_of(context), 1e-3)

    assert not report.skipped
    assert learner.scaler.get_scale() < 2.0**30


def test_one_image_fills_a_batch_with_fresh_noise_and_drops_its_caption_at_the_asked_rate(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)])
    context = prepare(
        make_spec(f"datasets[0].path={data}", "batch_size=400", "caption_dropout=0.25", family="sdxl"), tmp_path
    )

    (microbatch,) = batch_of(context)

    assert len(microbatch.targets.unique(dim=0)) == 400
    assert microbatch.targets.std().item() == pytest.approx(1, abs=0.02)
    dropped = (microbatch.inputs.text["prompt_embeds"] == 0).all(dim=(1, 2))
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.06)


def test_file_names_do_not_change_the_batch(make_spec, tmp_path):
    first, second = write_images(tmp_path / "first"), write_images(tmp_path / "second")
    for path in second.iterdir():
        path.rename(path.with_stem(f"holiday {path.stem}"))

    batches = [batch_of(prepare(make_spec(f"datasets[0].path={data}"), f"{data}-run")) for data in (first, second)]

    assert torch.equal(*(flat(each.inputs.latents for each in batch) for batch in batches))
