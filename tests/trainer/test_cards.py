"""The program on each kind of model card, run as it is printed."""

import re
import shutil
import sys
from contextlib import chdir

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.support import f_lite
from tests.support.data import picture
from tests.support.models import WITHOUT_BIASES
from tests.support.single_files import in_scaled_fp8, original_denoiser, original_vae, write_single_file
from tests.support.stock import HAS_TORCHVISION, denoiser_of, stock_pipeline
from tunerd_trainer.library import train

SETTINGS = ("validation.prompts=a red fox", "optimizer.learning_rate=1e-2")


@pytest.fixture(autouse=True)
def f_lites_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "f_lite", f_lite)


@pytest.fixture(autouse=True)
def small_kontext_references(monkeypatch):
    monkeypatch.setattr("diffusers.pipelines.flux.pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS", [(32, 32)])


def run_card(exported):
    index = re.search(r"diffusers\.(\w+)\.from_", (exported / "README.md").read_text())
    if not HAS_TORCHVISION and index and re.match("Flux2Pipeline|QwenImage(Edit|21)", index[1]):
        pytest.skip("The published processor needs torchvision, so `make test-versions` runs this.")
    picture((32, 32), (0, 0)).save(exported / "reference-1.png")
    with chdir(exported):
        exec(re.search(r"```python(.*?)```", (exported / "README.md").read_text(), re.DOTALL)[1], names := {})
    return names["pipeline"]


def assert_card_gives_the_validation_image(exported, levels=1):
    pipeline = run_card(exported)
    before, after = (
        np.asarray(Image.open(min(folder.glob("*[!0-9].png"), default=min(folder.iterdir()))), dtype=int)
        for folder in sorted((exported.parents[1] / "validations").iterdir())
    )
    generated = np.asarray(Image.open(exported / "image.png"))
    assert np.abs(after - generated).max() <= levels
    assert np.abs(after - generated).mean() < 0.3 * np.abs(before - generated).mean()
    return pipeline


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.full_unless(family=["sd3", "sdxl", "f-lite", "ddpm"])
def test_each_familys_card_gives_the_validation_image(family, method, make_spec, tmp_path):
    spec = make_spec(*SETTINGS, f"method={method}", "validation.resolution=32x32", family=family)

    assert_card_gives_the_validation_image(train(spec, tmp_path))


@pytest.mark.parametrize(("family", "skip"), [("sd", 2), ("sdxl", 1), ("sd3", 1)])
@pytest.mark.full_unless(family=["sd", "sd3"])
def test_the_card_skips_the_clip_layers_that_training_did(family, skip, make_spec, tmp_path):
    settings = (f"model.clip_skip={skip}", "lora.text_encoders=true", "validation.resolution=32x32")
    settings += ("validation.guidance=1",) * (family == "sd3")  # Its pipeline skips no layer for the negative prompt.

    assert_card_gives_the_validation_image(train(make_spec(*SETTINGS, *settings, family=family), tmp_path))


def test_a_lokrs_card_merges_it_into_the_denoiser_and_the_text_encoders(make_spec, tmp_path):
    settings = ("method=lokr", "lora={rank: 2, text_encoders: true}", "validation.resolution=32x32")

    assert_card_gives_the_validation_image(train(make_spec(*SETTINGS, *settings, family="sdxl"), tmp_path))


@pytest.mark.parametrize(("precision", "method"), [("bf16", "lora"), ("fp16", "dora"), ("bf16", "bitfit")])
@pytest.mark.full_unless(family=["flux"])
def test_the_card_of_a_half_precision_run_generates_an_image(family, precision, method, make_spec, tmp_path):
    method = "full" if method == "bitfit" and family in WITHOUT_BIASES else method
    exported = train(make_spec(f"precision={precision}", f"method={method}", family=family), tmp_path)

    pipeline = run_card(exported)

    half = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert denoiser_of(pipeline).dtype == (torch.float32 if family == "ddpm" else half)
    assert np.asarray(Image.open(exported / "image.png")).std() > 5


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize(
    ("family", "sampler"), [("sd", "DDIMScheduler"), ("sdxl", "EulerDiscreteScheduler"), ("ddpm", "DDIMScheduler")]
)
@pytest.mark.filterwarnings("error:The configuration file of this scheduler")
@pytest.mark.full_unless(family=["sd"])
def test_the_card_samples_from_pure_noise_at_zero_snr(family, sampler, method, make_spec, tmp_path):
    settings = ("objective={prediction: v, zero_terminal_snr: true}", f"method={method}")

    pipeline = assert_card_gives_the_validation_image(train(make_spec(*SETTINGS, *settings, family=family), tmp_path))

    config = pipeline.scheduler.config
    assert (type(pipeline.scheduler).__name__, pipeline.scheduler.timesteps[0]) == (sampler, 999)
    assert (config.prediction_type, config.rescale_betas_zero_snr) == ("v_prediction", True)


@pytest.mark.parametrize("family", ["sd", "sdxl"])
@pytest.mark.slow_unless(family=["sdxl"])
def test_a_controlnets_card_gives_the_validation_image(family, images, make_spec, tmp_path):
    settings = ("method=controlnet", f"datasets[0].conditioning={images}", "validation.guidance=3")
    exported = train(make_spec(*SETTINGS, *settings, family=family), tmp_path)
    shutil.copy(images / "000.png", exported / "conditioning.png")

    assert_card_gives_the_validation_image(exported)


def with_only_fp16_files(pipeline, folder, base):
    pipeline.to(dtype=torch.float16).save_pretrained(folder / "model", variant="fp16")
    return [f"model.path={folder / 'model'}"]


def with_a_whole_single_file(pipeline, folder, base):
    file = write_single_file(base.name, pipeline, folder / "mix.safetensors")
    return [f"model.path={file}", f"model.pipeline={base}"]


def with_a_denoiser_alone(pipeline, folder, base):
    save_file(original_denoiser(base.name, denoiser_of(pipeline)), folder / "mix.safetensors")
    return [f"model.path={folder / 'mix.safetensors'}", f"model.pipeline={base}"]


def with_scaled_fp8_as_comfyui_saves_it(pipeline, folder, base):
    stored, _ = in_scaled_fp8(original_denoiser(base.name, denoiser_of(pipeline)))
    save_file({key.replace("_norm.scale", "_norm.weight"): each for key, each in stored.items()}, folder / "mix.sft")
    return [f"model.path={folder / 'mix.sft'}", f"model.pipeline={base}"]


def without_t5(pipeline, folder, base):
    pipeline.register_modules(text_encoder_3=None, tokenizer_3=None)
    pipeline.save_pretrained(folder / "model")
    return [f"model.path={folder / 'model'}"]


def with_a_vae_file(pipeline, folder, base):
    save_file(original_vae(pipeline.vae), folder / "vae.safetensors")
    return [f"model.vae={folder / 'vae.safetensors'}"]


def with_a_vae_folder(pipeline, folder, base):
    pipeline.vae.save_pretrained(folder / "vae")
    return [f"model.vae={folder / 'vae'}"]


def with_another_pipelines_vae(pipeline, folder, base):
    pipeline.save_pretrained(folder / "other")
    return [f"model.vae={folder / 'other'}"]


@pytest.mark.parametrize(
    ("family", "source"),
    [
        ("sdxl", with_only_fp16_files),
        ("sd", with_a_whole_single_file),
        ("sdxl", with_a_whole_single_file),
        ("sd3", with_a_whole_single_file),
        ("sd3", with_a_denoiser_alone),
        ("sd3", without_t5),
        *((family, with_scaled_fp8_as_comfyui_saves_it) for family in ("flux2-klein", "qwen-image", "z-image", "sdxl")),
        ("sd", with_a_vae_file),
        ("sd", with_a_vae_folder),
        ("sd", with_another_pipelines_vae),
    ],
)
@pytest.mark.slow
@pytest.mark.full_unless(family=["sd3", "sd", "flux2-klein"])
def test_the_card_loads_the_base_from_where_the_run_did(family, source, models, make_spec, tmp_path):
    pipeline = stock_pipeline(models[family])
    for part in (each for each in pipeline.components.values() if isinstance(each, diffusers.ModelMixin)):
        for weight in part.parameters():
            weight.data *= 1.05
    settings = source(pipeline, tmp_path, models[family])

    assert_card_gives_the_validation_image(train(make_spec(*SETTINGS, *settings, family=family), tmp_path / "run"))
