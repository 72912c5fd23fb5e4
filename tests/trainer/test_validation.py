"""Validation's settings, against the stock pipeline."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.steps import prepare_run
from tests.support.stock import stock_pipeline
from tunerd_trainer.library import check, train


def first_images(spec, folder):
    events = []
    train(spec, folder, on_event=events.append)
    return next(event.validation.images for event in events if event.HasField("validation"))


def test_every_setting_reaches_every_image(models, make_spec, tmp_path):
    (library := tmp_path / "prompts.json").write_text(json.dumps({"The Owl": "a blue owl"}))
    settings = {"prompts": "a red fox", "prompt_library": library, "negative_prompt": "a picture", "seed": 9}
    settings |= {"guidance": 6, "guidance_rescale": 0.7, "timestep_spacing": "trailing", "images_per_prompt": 2}
    overrides = [f"validation.{key}={value}" for key, value in settings.items()]

    images = first_images(make_spec(*overrides, "validation.resolution=[32, 48x32]", family="sdxl"), tmp_path)

    pipeline = stock_pipeline(models["sdxl"])
    pipeline.scheduler = pipeline.scheduler.from_config(
        {**pipeline.scheduler.config, "_use_default_values": []}, timestep_spacing="trailing"
    )
    options = {"negative_prompt": "a picture", "guidance_scale": 6, "guidance_rescale": 0.7, "num_inference_steps": 2}
    assert [(image.artifact.name.rpartition("/")[2], image.seed) for image in images] == [
        (f"{name}-{size}-{copy + 1}.png", seed + copy)
        for name, seed in (("00-a-red-fox", 9), ("01-the-owl", 11))
        for size in ("32x32", "48x32")
        for copy in range(2)
    ]
    for image in images:
        ours, noise = Image.open(tmp_path / image.artifact.name), torch.Generator().manual_seed(image.seed)
        (theirs,) = pipeline(image.prompt, width=ours.width, height=ours.height, generator=noise, **options).images
        assert np.abs(np.asarray(ours, dtype=int) - theirs).max() <= 1


def test_a_setting_that_the_familys_sampler_lacks_gets_a_warning(make_spec, tmp_path):
    settings = {"negative_prompt": "blurry", "guidance_rescale": 0.7, "timestep_spacing": "trailing"}
    spec = make_spec(*(f"validation.{key}={value}" for key, value in settings.items()), family="flux")

    assert [warning.field for warning in check(spec, tmp_path).warnings] == [f"validation.{key}" for key in settings]


@pytest.mark.parametrize(("precision", "method"), [("fp16", "lora"), ("bf16", "dora")])
@pytest.mark.full_unless(family=["flux-kontext"])
def test_an_adapter_trains_and_validates_in_half_precision_without_autocast(
    family, precision, method, make_spec, tmp_path
):
    settings = (f"precision={precision}", f"method={method}", "steps=1", "batch_size=1", "validation.prompts=a fox")
    autocasts = set()

    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *call: autocasts.add(torch.is_autocast_enabled("cpu"))
    ):
        spec = make_spec(*settings, family=family)
        prepared = prepare_run(spec, tmp_path, on_event=(events := []).append)
        prepared.train()

    assert [event.step for event in events if event.validation.images] == [0, 1]
    assert [event.step_done.skipped for event in events if event.HasField("step_done")] == [False]
    assert autocasts == {False}
