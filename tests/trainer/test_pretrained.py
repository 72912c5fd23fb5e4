"""Published weights and real photographs. These tests download about 570 MB from the Hub."""

import itertools
import json
import shutil

import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from skimage import data

from tests.support.scorers import DEFAULT_SCORER, similarities
from tests.support.steps import prepare_run
from tunerd import load_spec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.demo.faces import write_faces
from tunerd_trainer.library import train
from tunerd_trainer.models.scorer import Scorer, check_scorer
from tunerd_trainer.storage.allowed import ANYWHERE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

DDPM, VAE = "google/ddpm-cifar10-32", "stabilityai/sd-vae-ft-mse"


@pytest.fixture(autouse=True)
def online(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


@torch.no_grad()
def noise_prediction_loss(pipeline, folder):
    """At other timesteps, and with other noise, than tunerd's own held-out loss."""
    images = [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]
    clean, losses = VaeImageProcessor().preprocess(images, 32, 32), []
    for timestep in range(50, 1000, 100):
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(timestep))
        noisy = pipeline.scheduler.add_noise(clean, noise, torch.tensor(timestep))
        losses.append((pipeline.unet(noisy, timestep).sample - noise).square().mean().item())
    return np.mean(losses)


@pytest.mark.parametrize(("steps", "share"), [(30, 0.99), pytest.param(120, 0.92, marks=pytest.mark.full)])
def test_a_lora_on_faces_lowers_stock_diffusers_loss_on_other_faces(steps, share, tmp_path):
    trained, held_out = write_faces(tmp_path / "a", range(84)), write_faces(tmp_path / "b", range(92, 100))
    settings = {"lora": {"rank": 8}, "steps": steps, "batch_size": 4, "optimizer": {"learning_rate": 1e-3}}
    looking = {"every": 0, "images_per_prompt": 1, "inference_steps": 2}
    spec = load_spec({"model": DDPM, "datasets": [trained], "validation": looking, **settings})

    exported = train(spec, tmp_path / "run")

    pipeline = diffusers.DDPMPipeline.from_pretrained(DDPM)
    base = noise_prediction_loss(pipeline, held_out)
    peft.PeftModel.from_pretrained(pipeline.unet, exported)
    tuned = noise_prediction_loss(pipeline, held_out)
    print(f"the held-out loss went from {base:.5f} to {tuned:.5f}: {tuned / base:.3f}")
    assert tuned <= share * base


@pytest.mark.full
def test_a_lora_trained_through_8_bit_products_is_as_good_as_its_unquantized_twin(tmp_path):
    """Only the attention layers and the time embeddings are linear, so most of this UNet stays unquantized."""
    trained, held_out = write_faces(tmp_path / "a", range(84)), write_faces(tmp_path / "b", range(92, 100))
    settings = {"lora": {"rank": 8}, "steps": 120, "batch_size": 4, "optimizer": {"learning_rate": 1e-3}}
    looking = {"every": 0, "images_per_prompt": 1, "inference_steps": 2}
    values, losses = {"model": DDPM, "datasets": [trained], "validation": looking, **settings}, {}
    base = noise_prediction_loss(diffusers.DDPMPipeline.from_pretrained(DDPM), held_out)

    for name in ("none", "int8-w8a8"):
        exported = train(load_spec(values, [f"model.quantization={name}"]), tmp_path / name, cache=tmp_path / "cache")
        pipeline = diffusers.DDPMPipeline.from_pretrained(DDPM)
        peft.PeftModel.from_pretrained(pipeline.unet, exported)
        losses[name] = noise_prediction_loss(pipeline, held_out) / base

    print(losses)
    assert losses["int8-w8a8"] != losses["none"] == pytest.approx(losses["int8-w8a8"], abs=0.005)


def write_scenes(folder):
    """40 squares cut from colour photographs that have no face in them."""
    folder.mkdir()
    for photograph, place in itertools.product((data.coffee, data.rocket), range(20)):
        top, left = 50 * (place // 5), 80 * (place % 5)
        square = Image.fromarray(photograph()[top : top + 240, left : left + 240]).resize((32, 32))
        square.save(folder / f"{photograph.__name__}-{place:02d}.png")
    return folder


@pytest.mark.full
def test_likeness_rises_on_the_right_photographs_falls_on_the_wrong_ones_and_is_the_dino_score(tmp_path):
    held_out, likeness = write_faces(tmp_path / "held-out", range(92, 100)), {}
    settings = {"model": DDPM, "lora": {"rank": 8}, "steps": 120, "batch_size": 4, "optimizer": {"learning_rate": 3e-3}}
    settings["validation"] = {"datasets": [held_out], "scores": True, "every": 40, "images_per_prompt": 16}
    real = [Image.open(path).resize((32, 32), Image.Resampling.LANCZOS) for path in held_out.iterdir()]

    for data_folder in (write_faces(tmp_path / "faces", range(40)), write_scenes(tmp_path / "scenes")):
        run, events = tmp_path / f"on-{data_folder.name}", []
        train(load_spec(settings | {"datasets": [data_folder]}), run, on_event=events.append)
        validations = [event.validation for event in events if event.HasField("validation")]
        likeness[data_folder.name] = [each.likeness for each in validations]
        direct = similarities(
            DEFAULT_SCORER, [run / each.artifact.name for each in validations[-1].images], real
        ).mean()
        print(data_folder.name, likeness[data_folder.name], "computed directly:", direct)
        assert validations[-1].likeness == pytest.approx(direct, abs=1e-5)

    assert likeness["faces"] == sorted(likeness["faces"])
    assert likeness["faces"][-1] > 2 * likeness["faces"][0]
    assert likeness["scenes"][-1] < likeness["scenes"][0]


def test_the_default_scorer_tells_faces_from_scenes(tmp_path):
    check_scorer(DEFAULT_SCORER, ANYWHERE)
    faces, scenes = write_faces(tmp_path / "faces", range(4)), write_scenes(tmp_path / "scenes")
    paths = [*faces.iterdir(), *sorted(scenes.iterdir())[::10]]

    rows = Scorer.load(DEFAULT_SCORER, ANYWHERE, tmp_path, Reporter()).embed(
        [Image.open(each).convert("RGB") for each in paths]
    )

    found = (rows @ rows.T).numpy()
    assert found == pytest.approx(similarities(DEFAULT_SCORER, paths, paths), abs=1e-5)
    assert found[:4, :4].min() > found[:4, 4:].max()


def test_cached_latents_of_photographs_are_those_of_stock_diffusers(models, make_spec, tmp_path):
    config = shutil.copytree(models["sd"], tmp_path / "model") / "vae" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"scaling_factor": 0.18215}))
    (photos := tmp_path / "photos").mkdir()
    for photograph in (data.astronaut, data.chelsea):
        Image.fromarray(photograph()[60:188, 130:322]).save(photos / f"{photograph.__name__}.png")
    datasets = f"datasets=[{{path: {photos}, caption: a picture, resolution: 192x128}}]"
    settings = (f"model.path={tmp_path / 'model'}", f"model.vae={VAE}", "precision=bf16", datasets)

    prepared = prepare_run(make_spec(*settings, family="sd"), tmp_path / "run")

    vae = diffusers.AutoencoderKL.from_pretrained(VAE).requires_grad_(False)
    views = prepared.first_plan().batch(0)
    for view in views:
        pixels = VaeImageProcessor().preprocess(Image.open(view.sample.target.location.path))
        stock = vae.encode(pixels.contiguous()).latent_dist  # In channels-last layout, the sums round otherwise.
        cached = read_entry(prepared.cache.image(view.crops()[0]))
        torch.testing.assert_close(cached["mean"], stock.mean[0] * 0.18215)
        torch.testing.assert_close(cached["std"], stock.std[0] * 0.18215)
    assert len({view.sample for view in views}) == 2
    assert prepared.batch()[0].targets.shape == (2, 4, 16, 24)
