"""Each family against its stock diffusers pipeline."""

import inspect
from contextlib import closing

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline
from PIL import Image

from tests.support.data import picture, write_images
from tests.support.models import denoiser_of, stock_options, stock_pipeline
from tunerd_proto.internal.job_pb2 import Draw
from tunerd_trainer.data.batches import BatchLoader
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.library import prepare
from tunerd_trainer.training.objectives import Example
from tunerd_trainer.training.step import Learner
from tunerd_trainer.training.validation import validate

WIDTH, HEIGHT, PROMPT = 48, 32, "a red fox"


def record_calls(module):
    """The arguments of each forward call by name, defaults included, and its output."""
    calls = []

    def record(module, args, kwargs, output):
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        calls.append((bound.arguments, output[0]))

    module.register_forward_hook(record, with_kwargs=True)
    return calls


def unpacked(family, latents):
    return FluxPipeline._unpack_latents(latents, HEIGHT, WIDTH, 4) if family == "flux" else latents


def assert_same(ours, stock, name):
    if isinstance(stock, dict) and stock:
        assert ours.keys() == stock.keys()
        for key in stock:
            assert_same(ours[key], stock[key], key)
    elif isinstance(stock, torch.Tensor):
        expected = stock.expand(1) if stock.ndim == 0 else stock
        torch.testing.assert_close(ours, expected, rtol=1e-6, atol=1e-6, msg=lambda why: f"{name}: {why}")
    else:
        assert (ours or None) == (stock or None), name


def test_the_denoiser_gets_the_stock_pipelines_arguments(family, models, make_spec, tmp_path, monkeypatch):
    stock = stock_pipeline(models[family])
    stock_calls, options = record_calls(denoiser_of(stock)), stock_options(family)
    if family == "flux":
        options["guidance_scale"] = 2.5
    if family == "sdxl":  # A 120 x 64 source is scaled to 60 x 32, and 6 pixels are cut from its left.
        options |= {"original_size": (64, 120), "crops_coords_top_left": (0, 6)}
    stock(PROMPT, width=WIDTH, height=HEIGHT, num_inference_steps=3, output_type="latent", **options)
    expected, stock_output = stock_calls[1]
    noisy = unpacked(family, expected["sample" if family == "sdxl" else "hidden_states"])[0].numpy()
    example = Example(noisy, stock.scheduler.timesteps[1].item(), np.zeros_like(noisy))

    data = write_images(tmp_path / "data", [(120, 64)])
    overrides = [f"datasets=[{{path: {data}, resolution: {WIDTH}x{HEIGHT}}}]", "batch_size=1", "caption_dropout=0"]
    context = prepare(make_spec(*overrides, "method=full", "model.embedded_guidance=2.5", family=family), tmp_path)
    objective = type(context.model.family.objective(context.model.layout.scheduler))
    monkeypatch.setattr(objective, "corrupt", lambda *arguments: example)  # The stock pipeline's latent and time.
    learner = Learner.load(context)
    our_calls = record_calls(learner.denoiser)
    with closing(BatchLoader(context)) as batches:
        (microbatch,) = batches.get(0, context.recipe.journal.changes[0])
    prediction = context.model.family.denoise(learner.denoiser, microbatch.to(context.placement).inputs)

    assert_same(our_calls[0][0], expected, "arguments")
    torch.testing.assert_close(prediction, unpacked(family, stock_output), rtol=1e-4, atol=1e-5)


def test_the_text_shapes_known_from_configs_are_those_encoded(family, make_spec, tmp_path):
    context = prepare(make_spec(family=family), tmp_path)

    encoded = {name: tuple(tensor.shape[1:]) for name, tensor in read_entry(context.cache.text("")).items()}

    assert context.model.family.text_shapes(context.model.layout) == encoded


def test_latents_are_on_the_scale_that_the_stock_pipeline_decodes(family, models, make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(WIDTH, HEIGHT)])
    context = prepare(make_spec(f"datasets=[{{path: {data}, resolution: {WIDTH}x{HEIGHT}}}]", family=family), tmp_path)
    (view, _) = context.plan(context.recipe.journal.changes[0].revision).batch(0)
    stock = stock_pipeline(models[family])
    config = stock.vae.config

    posterior = stock.vae.encode(stock.image_processor.preprocess(picture((WIDTH, HEIGHT), (0, 0)))).latent_dist

    cached = read_entry(context.cache.latent(view))
    torch.testing.assert_close(cached["mean"], (posterior.mean[0] - (config.shift_factor or 0)) * config.scaling_factor)
    torch.testing.assert_close(cached["std"], posterior.std[0] * config.scaling_factor)


def test_validation_draws_what_the_stock_pipeline_draws(family, models, make_spec, tmp_path):
    settings = (
        f"validation.resolution={WIDTH}x{HEIGHT}",
        "validation.guidance=4",
        f"validation.prompts={PROMPT}",
        "seed=7",
    )
    context = prepare(make_spec(*settings, family=family), tmp_path)

    drawn = validate(context, Learner.load(context).denoiser, 0, Draw(prompts=[PROMPT]), context.spec.validation)

    options = stock_options(family) | {"guidance_scale": 4.0, "generator": torch.Generator("cpu").manual_seed(7)}
    (expected,) = stock_pipeline(models[family])(
        PROMPT, width=WIDTH, height=HEIGHT, num_inference_steps=2, **options
    ).images
    ours = np.asarray(Image.open(tmp_path / drawn.images[0].artifact.name), dtype=int)
    assert np.abs(ours - np.asarray(expected)).max() <= 1
    assert ours.std() > 5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_half_precision_trains_fp32_weights_and_validates(family, precision, method, make_spec, tmp_path):
    context = prepare(make_spec(f"precision={precision}", f"method={method}", family=family), tmp_path)
    learner = Learner.load(context)
    before = {name: weight.clone() for name, weight in learner.parameters.items()}
    calls = record_calls(learner.denoiser)

    with closing(BatchLoader(context)) as batches:
        report = learner.step(batches.get(0, context.recipe.journal.changes[0]), 1e-3)
    validate(context, learner.denoiser, 1, Draw(prompts=[""]), context.spec.validation)

    half = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert not report.skipped
    assert calls[0][1].dtype == half
    assert {weight.dtype for weight in learner.parameters.values()} == {torch.float32}
    assert {weight.dtype for weight in learner.denoiser.parameters() if not weight.requires_grad} <= {half}
    assert any(not torch.equal(before[name], weight) for name, weight in learner.parameters.items())
