"""What we export, loaded by stock diffusers."""

import shutil

import pytest
import torch
from diffusers import FluxPipeline

from tests.support.data import picture, write_images
from tests.support.models import denoiser_of, stock_options, stock_pipeline
from tunerd_trainer.library import prepare, train
from tunerd_trainer.training.checkpoints import restore
from tunerd_trainer.training.step import Learner


def sample(pipeline, family, steps=3):
    options = stock_options(family) | {"generator": torch.Generator().manual_seed(1), "output_type": "latent"}
    latents = pipeline("a red fox", width=32, height=32, num_inference_steps=steps, **options).images
    return FluxPipeline._unpack_latents(latents, 32, 32, 4) if family == "flux" else latents


@pytest.mark.parametrize("alpha", [4, 13])
def test_an_exported_lora_gives_the_trained_models_output(family, alpha, models, make_spec, tmp_path):
    spec = make_spec("lora.rank=4", f"lora.alpha={alpha}", "optimizer.learning_rate=1e-2", family=family)
    exported = train(spec, tmp_path)
    context = prepare(spec, tmp_path)
    learner = Learner.load(context)
    restore(context, learner, context.folder.saved_step())
    trained, loaded = stock_pipeline(models[family]), stock_pipeline(models[family])
    base = sample(loaded, family)
    trained.register_modules(**{context.model.layout.family.denoiser: learner.denoiser.eval()})

    loaded.load_lora_weights(exported)

    expected = sample(trained, family)
    assert [path.name for path in exported.iterdir()] == ["pytorch_lora_weights.safetensors"]
    assert (sample(loaded, family) - expected).norm() < 1e-3 * (base - expected).norm()


def test_a_full_export_stands_alone_even_from_sharded_half_precision_files(family, models, make_spec, tmp_path):
    stock_pipeline(models[family]).to(torch.float16).save_pretrained(
        tmp_path / "base", variant="fp16", max_shard_size="8KB"
    )
    assert list((tmp_path / "base" / "text_encoder").glob("*fp16-00002-of-*"))
    spec = make_spec("method=full", f"model.path={tmp_path / 'base'}", family=family)
    exported = train(spec, tmp_path / "run")
    context = prepare(spec, tmp_path / "run")
    learner = Learner.load(context)
    restore(context, learner, context.folder.saved_step())
    shutil.rmtree(tmp_path / "base")

    loaded = stock_pipeline(exported)

    torch.testing.assert_close(denoiser_of(loaded).state_dict(), learner.denoiser.state_dict(), rtol=0, atol=0)
    assert sample(loaded, family).isfinite().all()


@pytest.mark.slow
def test_a_full_fine_tune_on_one_image_gives_that_image_back(family, models, make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)])
    recipe = ("method=full", "steps=1500", "batch_size=8", "caption_dropout=0", "checkpoint.every=0")
    optimizer = "optimizer={learning_rate: 2e-3, schedule: cosine}"
    stock = stock_pipeline(models[family])
    mean = stock.vae.encode(stock.image_processor.preprocess(picture((32, 32), (0, 0)))).latent_dist.mean
    target = (mean - (stock.vae.config.shift_factor or 0)) * stock.vae.config.scaling_factor

    exported = train(make_spec(*recipe, optimizer, f"datasets[0].path={data}", family=family), tmp_path / "run")

    before, after = (
        (sample(each, family, 30) - target).norm() / target.norm() for each in (stock, stock_pipeline(exported))
    )
    print(f"{family}: the latent's relative error went from {before:.2f} to {after:.3f}")
    assert before > 1
    # From a predicted noise, the sampler magnifies the model's error up to 15 times.
    assert after < (0.4 if family == "sdxl" else 0.1)
