import math
from dataclasses import replace

import pytest
import torch

from tests.support.data import write_images
from tests.support.models import LLM_FAMILIES
from tests.support.steps import prepare_run
from tunerd_trainer.engine.passes import accumulate
from tunerd_trainer.engine.step import compute_gradient, optimizer_step
from tunerd_trainer.models.modules import blocks_of


def accumulated(state, prepared, batch):
    return accumulate(state.modules, prepared.model.family.denoise, batch, prepared.placement)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors if tensor is not None])


def gradient(state):
    return flat(weight.grad for weight in state.parameters.values())


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.full_unless(family=["flux", "pixart-sigma"])
def test_microbatches_of_any_size_give_the_gradient_of_the_mean_loss(family, method, make_spec, tmp_path):
    squares, wide = write_images(tmp_path / "squares", [(32, 32)] * 3), write_images(tmp_path / "wide", [(64, 32)] * 2)
    datasets = f"datasets=[{{path: {squares}, resolution: 32x32}}, {{path: {wide}, resolution: 64x32}}]"
    settings = (f"method={method}", datasets, "batch_size=5")
    if family in ("chroma", "qwen-image-2.1"):  # Only captions of one length share a microbatch.
        settings += ("datasets[0].caption=a fox", "datasets[1].caption=an owl", "caption_dropout=0")
    runs = {
        size: prepare_run(
            make_spec(*settings, f"microbatch_size={size}", family=family), tmp_path / str(size), cache=tmp_path
        )
        for size in (1, 2, 5)
    }
    plain = runs[1].load_state()
    losses = [
        (runs[1].model.family.denoise(plain.modules, one.inputs) - one.targets).square().mean()
        for one in runs[1].batch()
    ]
    torch.stack(losses).mean().backward()

    for size, shapes in {1: [1, 1, 1, 1, 1], 2: [1, 2, 2], 5: [2, 3]}.items():
        state, batch = runs[size].load_state(), runs[size].batch()
        loss = accumulated(state, runs[size], batch)

        assert sorted(len(microbatch.targets) for microbatch in batch) == shapes
        assert loss.item() == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
        assert (gradient(state) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()


@pytest.mark.full_unless(family=["sd3", "f-lite"])
def test_gradient_checkpointing_changes_no_bit(family, make_spec, tmp_path):
    gradients, calls = {}, {}
    for mode in ("always", "1", "never"):
        prepared = prepare_run(
            make_spec("method=full", f"gradient_checkpointing={mode}", family=family), tmp_path / mode, cache=tmp_path
        )
        state = prepared.load_state()
        calls[mode] = seen = []
        for block in blocks_of(state.modules, prepared.model.layout.family.blocks):
            block.register_forward_pre_hook(lambda block, inputs, seen=seen: seen.append(block))
        accumulated(state, prepared, prepared.batch()[:1])
        gradients[mode] = gradient(state)

    assert torch.equal(gradients["always"], gradients["never"])
    assert torch.equal(gradients["1"], gradients["never"])
    assert len(calls["never"]) + 1 == len(calls["1"]) < len(calls["always"])


@pytest.mark.parametrize("limit", [0, 0.01])
def test_a_step_is_adamw_on_the_clipped_gradient(limit, make_spec, tmp_path):
    optimizer = f"optimizer={{max_grad_norm: {limit}, weight_decay: 0.5, betas: [0.8, 0.9]}}"
    prepared = prepare_run(make_spec("method=full", optimizer), tmp_path)
    twin, state, batch = prepared.load_state(), prepared.load_state(), prepared.batch()
    accumulated(twin, prepared, batch)
    name = "proj_out.weight"
    norm = gradient(twin).norm().item()
    clipped = twin.parameters[name].grad * (limit / norm if limit else 1)

    report = optimizer_step(state, batch, 0.01)

    assert report.gradient_norm == pytest.approx(norm, rel=1e-4)
    assert norm > 0.01
    torch.testing.assert_close(
        state.optimizer.state[state.parameters[name]]["exp_avg"], 0.2 * clipped, rtol=1e-3, atol=0
    )
    expected = twin.parameters[name] * (1 - 0.01 * 0.5) - 0.01 * clipped / (clipped.abs() + 1e-8)
    torch.testing.assert_close(state.parameters[name], expected)


def test_a_step_that_is_not_finite_changes_nothing(make_spec, tmp_path):
    prepared = prepare_run(make_spec(), tmp_path)
    state, batch = prepared.load_state(), prepared.batch()
    before = flat(state.parameters.values())

    report = optimizer_step(state, [replace(each, targets=each.targets * math.nan) for each in batch], 1e-3)

    assert report.skipped
    assert torch.equal(flat(state.parameters.values()), before)
    assert not state.optimizer.state
    assert not optimizer_step(state, batch, 1e-3).skipped


def test_an_fp16_overflow_lowers_the_scale_and_loses_no_batch(make_spec, tmp_path):
    prepared = prepare_run(make_spec("precision=fp16"), tmp_path)
    state = prepared.load_state()
    state.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)

    report = optimizer_step(state, prepared.batch(), 1e-3)

    assert not report.skipped
    assert state.scaler.get_scale() < 2.0**30


def test_one_image_fills_a_batch_with_fresh_noise_and_drops_its_caption_at_the_asked_rate(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)])
    prepared = prepare_run(
        make_spec(f"datasets[0].path={data}", "batch_size=400", "caption_dropout=0.25", family="sdxl"), tmp_path
    )

    (microbatch,) = prepared.batch()

    assert len(microbatch.targets.unique(dim=0)) == 400
    assert microbatch.targets.std().item() == pytest.approx(1, abs=0.02)
    dropped = (microbatch.inputs.text["prompt_embeds"] == 0).all(dim=(1, 2))
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.06)


def test_file_names_do_not_change_the_batch(make_spec, tmp_path):
    first, second = write_images(tmp_path / "first"), write_images(tmp_path / "second")
    for path in second.iterdir():
        path.rename(path.with_stem(f"holiday {path.stem}"))

    batches = [prepare_run(make_spec(f"datasets[0].path={data}"), f"{data}-run").batch() for data in (first, second)]

    assert torch.equal(*(flat(each.inputs.latents for each in batch) for batch in batches))


@pytest.mark.parametrize("family", ["chroma", "pixart-sigma", *LLM_FAMILIES])
@pytest.mark.full_unless(family=["krea2", "z-image", "qwen-image", "chroma", "pixart-sigma"])
def test_microbatches_of_1_2_and_5_give_one_gradient_over_captions_of_different_lengths(family, make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)] * 5)
    for index, caption in enumerate(["", "a fox", "a red fox", "a blue owl", "owl owl owl owl"]):
        (data / f"{index:03d}.txt").write_text(caption)
    settings = (f"datasets[0].path={data}", "method=full", "batch_size=5", "caption_dropout=0")
    prepared = prepare_run(make_spec(*settings, "gradient_checkpointing=always", family=family), tmp_path)
    state, gradients = prepared.load_state(), []

    for size in (1, 2, 5):
        prepared.spec.microbatch_size = size
        compute_gradient(state, batch := prepared.batch())
        gradients.append(gradient(state))

    lengths = [length for microbatch in batch for length in microbatch.inputs.text_lengths]
    assert len(set(lengths)) >= (1 if family.startswith("flux2") else 3)  # FLUX.2 attends to its padding.
    assert len(batch) == (len(set(lengths)) if family in ("chroma", "qwen-image-2.1") else 1)
    assert all((each - gradients[0]).norm() < 1e-5 * gradients[0].norm() for each in gradients[1:])
