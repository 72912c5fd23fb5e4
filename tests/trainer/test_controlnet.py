import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.support.data import write_images
from tests.support.problems import problem_of
from tests.support.steps import prepare_run
from tests.support.stock import stock_pipeline, stock_posterior
from tunerd_proto.internal.job_pb2 import Encode
from tunerd_trainer.core.buckets import crop_of
from tunerd_trainer.core.files import key_of
from tunerd_trainer.data.cache import read_entry, write_entry
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.library import check, train
from tunerd_trainer.run import stages


def paired(folder, sizes):
    """Each conditioning image is its image's negative, at twice the size and with another ending."""
    images, hints = write_images(folder / "images", sizes), folder / "hints"
    hints.mkdir()
    for path in images.glob("*.png"):
        ImageOps.scale(ImageOps.invert(Image.open(path)), 2).save(hints / f"{path.stem}.bmp")
    return ("method=controlnet", f"datasets[0].path={images}", f"datasets[0].conditioning={hints}")


def stock_with(base, controlnet):
    pipeline = diffusers.AutoPipelineForText2Image.from_pipe(stock_pipeline(base), controlnet=controlnet)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_stock_diffusers_generates_validations_image_with_the_result(family, models, make_spec, tmp_path):
    settings = (*paired(tmp_path, [(32, 32)]), "validation.prompts=a red fox", "optimizer.learning_rate=1e-2")
    spec, run = make_spec(*settings, "checkpoint.every=2", family=family), tmp_path / "run"
    unbroken = (train(spec, run) / "diffusion_pytorch_model.safetensors").read_bytes()
    shutil.rmtree(run / "checkpoints" / "step-000004")

    exported = train(spec, run)

    pipeline = stock_with(models[family], diffusers.ControlNetModel.from_pretrained(exported))
    hint = Image.open(tmp_path / "hints" / "000.bmp").resize((32, 32), Image.Resampling.LANCZOS)
    steered, blind = (
        pipeline("a red fox", image=each, num_inference_steps=2, generator=torch.Generator().manual_seed(42)).images[0]
        for each in (hint, ImageOps.invert(hint))
    )
    generated = np.asarray(Image.open(run / "validations" / "step-000004" / "00-a-red-fox.png"), dtype=int)
    assert np.abs(generated - steered).max() <= 1 < np.abs(generated - blind).max()
    assert (exported / "diffusion_pytorch_model.safetensors").read_bytes() == unbroken


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_it_gets_the_image_as_the_stock_pipeline_gives_it_and_the_unet_stays_frozen(
    family, models, make_spec, tmp_path
):
    prepared = prepare_run(make_spec(*paired(tmp_path, [(32, 32)]), "batch_size=1", family=family), tmp_path)
    state, seen = prepared.load_state(), []
    controlnet = state.modules["controlnet"]
    controlnet.controlnet_cond_embedding.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))

    optimizer_step(state, prepared.batch(), 1e-3)
    hint = Image.open(tmp_path / "hints" / "000.bmp")
    stock_with(models[family], controlnet)("", image=hint, width=32, height=32, num_inference_steps=1, guidance_scale=1)

    torch.testing.assert_close(seen[0], seen[1], rtol=0, atol=1.01 / 255)
    assert set(state.parameters) == {f"controlnet.{name}" for name, _ in controlnet.named_parameters()}


def test_a_conditioning_image_is_cropped_and_mirrored_as_its_image_is(models, make_spec, tmp_path):
    shaping = ("datasets[0].resolution=32x32", "datasets[0].crop=random", "datasets[0].flip=true", "batch_size=16")
    prepared = prepare_run(make_spec(*paired(tmp_path, [(96, 32), (32, 80)]), *shaping, family="sd"), tmp_path)
    views, stock = set(prepared.first_plan().batch(0)), stock_pipeline(models["sd"])

    assert len(views) > 8
    for view in views:
        entry, control = (read_entry(prepared.cache.image(crop)) for crop in view.crops())
        image = ImageOps.invert(Image.fromarray(control["pixels"].permute(1, 2, 0).numpy()))
        assert (stock_posterior(stock, image)[0][0] - entry["mean"]).norm() < 0.05 * entry["mean"].norm()


def test_an_image_without_a_fitting_partner_is_named_and_skipped(make_spec, tmp_path):
    settings, events = paired(tmp_path, [(32, 32)] * 7), []
    (tmp_path / "hints" / "000.bmp").unlink()
    (tmp_path / "hints" / "001.bmp").write_bytes(b"damaged")
    Image.new("RGB", (64, 32)).save(tmp_path / "hints" / "002.bmp")

    prepared = prepare_run(make_spec(*settings, family="sd"), tmp_path, on_event=events.append)

    assert prepared.recipe.journal.changes[0].revision.images == 4
    assert all(f"00{index}.png" in str(events) for index in range(3))


def test_what_a_controlnet_needs_is_asked_for(make_spec, tmp_path):
    method, *data = paired(tmp_path, [(32, 32)])

    assert problem_of(check, make_spec(method, family="sd"), tmp_path).field == "datasets[0].conditioning"
    assert problem_of(check, make_spec(*data, family="sd"), tmp_path).code == "WRONG_METHOD"
    assert problem_of(check, make_spec(method, *data), tmp_path).code == "FAMILY_UNSUPPORTED"


def test_each_role_has_its_own_cache_entry_and_the_targets_serves_other_methods(make_spec, tmp_path):
    settings = paired(tmp_path, [(32, 32)])
    with_control = prepare_run(make_spec(*settings, family="sd"), tmp_path / "controlnet")
    plain = prepare_run(make_spec(f"datasets[0].path={tmp_path / 'images'}", family="sd"), tmp_path / "lora")

    def entries(prepared):
        paths = map(prepared.cache.image, prepared.first_plan().batch(0)[0].crops())
        return [(path.name, set(read_entry(path))) for path in paths]

    target, control = entries(with_control)
    assert entries(plain) == [target]
    assert (target[1], control[1]) == ({"mean", "std"}, {"pixels"})


def test_a_format_1_cache_entry_is_split_by_role_without_reading_the_files(make_spec, tmp_path):
    prepared = prepare_run(make_spec(*paired(tmp_path, [(32, 32)]), family="sd"), tmp_path / "run")
    cache, (before,), (target, control) = prepared.cache, prepared.batch(), prepared.first_plan().batch(0)[0].crops()
    geometry = (target.bucket, crop_of(target.source, target.bucket, target.place), False, "white")
    key = key_of(cache.image_encoder, "cpu", target.asset.sha256, *geometry, control.asset.sha256)
    combined = read_entry(cache.image(target)) | {"conditioning": read_entry(cache.image(control))["pixels"]}
    for folder in (cache.folder / "latents", tmp_path / "images", tmp_path / "hints"):
        shutil.rmtree(folder)
    write_entry(cache.folder / "latents" / key[:2] / key, combined)

    stages.encode(prepared.job, Encode(from_step=0), prepared.reporter)

    (after,) = prepared.batch()
    assert torch.equal(after.inputs.latents, before.inputs.latents)
    assert torch.equal(after.inputs.paired["control"], before.inputs.paired["control"])
