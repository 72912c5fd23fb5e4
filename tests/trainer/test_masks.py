"""The masked loss. test_layouts.py has the ways in which other tools store masks."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.data import picture, write_images
from tests.support.problems import problem_of
from tests.support.steps import prepare_run, single_samples, trained_bytes
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.library import check

SQUARES = [(32, 32)] * 3


def write_masks(folder, mask, count=3):
    folder.mkdir()
    for index in range(count):
        Image.fromarray(mask).save(folder / f"{index:03d}.png")
    return folder


def gradient_mask():
    return np.random.default_rng(0).integers(0, 256, (32, 32), dtype=np.uint8) * (np.arange(32) < 20).astype(np.uint8)


@pytest.mark.parametrize("least", [0, 0.3])
def test_each_latent_pixels_error_is_weighted_by_the_masks_mean_over_it(least, make_spec, tmp_path):
    mask, images = gradient_mask(), write_images(tmp_path / "images", SQUARES)
    dataset = f"{{path: {images}, resolution: 32, masks: {write_masks(tmp_path / 'masks', mask)}}}"
    prepared = prepare_run(make_spec(f"datasets=[{dataset}]", f"datasets[0].unmasked_weight={least}"), tmp_path)
    state, batch = prepared.load_state(), prepared.batch()
    errors = [prepared.model.family.denoise(state.modules, one.inputs) - one.targets for one in single_samples(batch)]

    loss = optimizer_step(state, batch, 0).loss

    weights = torch.tensor(mask.reshape(8, 4, 8, 4).mean((1, 3)) / 255).clamp(min=least)
    assert loss == pytest.approx((torch.cat(errors).square() * weights).mean().item(), rel=1e-5)


def test_a_white_mask_changes_no_bit_even_where_only_some_images_have_one(images, make_spec, tmp_path):
    masked = write_images(tmp_path / "masked")
    for name in ("000", "002", "003"):
        size = Image.open(masked / f"{name}.png").size
        Image.new("L", (size[0] * 3, size[1] * 3), 255).save(masked / f"{name}-masklabel.png")
    settings = ("datasets[0].crop=random", "datasets[0].flip=true", "batch_size=4")
    spec = make_spec(*settings, f"datasets[0].path={masked}")

    assert trained_bytes(spec, tmp_path / "a") == trained_bytes(make_spec(*settings), tmp_path / "b")
    assert sum(len(sample.assets) == 2 for sample in prepare_run(spec, tmp_path / "a").samples()) == 3


def test_a_folder_a_column_and_the_alpha_channel_give_the_same_masks(make_spec, tmp_path):
    mask, images = gradient_mask(), write_images(tmp_path / "images", SQUARES)
    masks, with_alpha = write_masks(tmp_path / "masks", mask), write_images(tmp_path / "alpha", SQUARES)
    rows = [{"image": f"images/00{n}.png", "keep": f"masks/00{n}.png", "text": "a fox"} for n in range(3)]
    (tmp_path / "table.json").write_text(json.dumps(rows))
    for path in with_alpha.glob("*.png"):
        Image.merge("RGBA", [*Image.open(path).split(), Image.fromarray(mask)]).save(path)
    sources = (
        f"path: {images}, masks: {masks}",
        f"path: {tmp_path}/table.json, mask_column: keep",
        f"path: {with_alpha}, alpha_mask: true",
    )

    for index, source in enumerate(sources):
        spec = make_spec(f"datasets=[{{{source}, resolution: 32}}]")
        (batch,) = prepare_run(spec, tmp_path / str(index), cache=tmp_path / "cache").batch()

        expected = torch.tensor(mask.reshape(8, 4, 8, 4).mean((1, 3)) / 255, dtype=torch.float32)
        torch.testing.assert_close(batch.masks, expected.expand(2, 1, 8, 8))


def test_a_mask_takes_its_images_crop_and_flip(make_spec, tmp_path):
    """The model works on pixels, and each image is its own mask at half the size."""
    (images := tmp_path / "images").mkdir()
    (masks := tmp_path / "masks").mkdir()
    (image := picture((192, 64), 0).convert("L")).save(images / "0.png")
    image.reduce(2).save(masks / "0.png")
    dataset = f"{{path: {images}, masks: {masks}, resolution: 32x32, crop: random, flip: true}}"
    spec = make_spec(f"datasets=[{dataset}]", "batch_size=12", "objective.prediction=sample", family="ddpm")

    (batch,) = prepare_run(spec, tmp_path).batch()

    assert len(batch.masks.unique(dim=0)) > 4
    torch.testing.assert_close(batch.masks[:, 0], (batch.targets[:, 0] + 1) / 2, atol=0.02, rtol=0)


def test_two_sources_of_masks_are_refused_with_a_fix_that_passes(images, make_spec, tmp_path):
    both = (f"datasets[0].masks={images}", "datasets[0].alpha_mask=true")

    problem = problem_of(check, make_spec(*both), tmp_path)

    assert "masks and alpha_mask" in problem.reason
    assert check(make_spec(*both, *problem.overrides), tmp_path).images == 7


def test_a_weight_for_masks_that_were_not_found_is_noted(make_spec, tmp_path):
    prepare_run(make_spec("datasets[0].unmasked_weight=0.1"), tmp_path, on_event=(events := []).append)

    assert any("no image has a mask" in event.notice for event in events)
