"""`clip_skip`, captions in chunks, and CLIP in training, against the stock pipelines. A tiny chunk has 4 tokens."""

import shutil

import numpy as np
import peft
import pytest
import torch
from PIL import Image

from tests.support.data import write_images
from tests.support.problems import problem_of
from tests.support.steps import prepare_run, single_samples, trained_bytes
from tests.support.stock import stock_options, stock_pipeline, with_lora
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.engine.step import compute_gradient
from tunerd_trainer.library import check, train
from tunerd_trainer.models.modules import Modules

TRAINED = ("lora.text_encoders=true", "optimizer.learning_rate=1e-2")
CHUNKS = ("a red fox a", "blue owl a red", "picture")
CLIP_FAMILIES = ("sd", "sdxl", "sd3", "flux")


def stock_text(pipeline, family, caption, **options):
    if family == "flux":
        tokens, pooled, _ = pipeline.encode_prompt(caption, max_sequence_length=6)
    elif family == "sd":
        return {"prompt_embeds": pipeline.encode_prompt(caption, "cpu", 1, False)[0]}
    else:
        more = {"prompt_2": None, "prompt_3": None, "max_sequence_length": 6} if family == "sd3" else {}
        tokens, _, pooled, _ = pipeline.encode_prompt(caption, do_classifier_free_guidance=False, **more, **options)
    return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}


@pytest.mark.parametrize(("family", "skip"), [("sd", 2), ("sdxl", 1), ("sd3", 1)])
def test_clip_skip_counts_layers_from_the_end(family, skip, models, make_spec, tmp_path):
    default, skipping = (
        prepare_run(make_spec(*more, family=family), tmp_path / str(len(more)), cache=tmp_path / "cache")
        for more in ((), (f"model.clip_skip={skip}",))
    )
    pipeline = stock_pipeline(models[family])
    if family == "sd":
        del pipeline.text_encoder.encoder.layers[-1]

    ours = read_entry(skipping.cache.text("a red fox"))

    torch.testing.assert_close(ours, stock_text(pipeline, family, "a red fox", clip_skip=skip - 2))
    assert not torch.allclose(ours["prompt_embeds"], read_entry(default.cache.text("a red fox"))["prompt_embeds"])


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_long_caption_is_its_chunks_end_to_end_and_a_short_one_stays_as_it_is(family, models, make_spec, tmp_path):
    images, caption = write_images(tmp_path / "images", [(32, 32)] * 3), " ".join(CHUNKS)
    (images / "000.txt").write_text(caption)
    (images / "001.txt").write_text(f"{caption} a red fox a blue owl")
    spec = make_spec(f"datasets[0].path={images}", "model.max_text_tokens=12", "batch_size=3", family=family)
    prepared, pipeline = prepare_run(spec, tmp_path), stock_pipeline(models[family])

    pieces = [stock_text(pipeline, family, chunk) for chunk in CHUNKS]
    joined = pieces[0] | {"prompt_embeds": torch.cat([each["prompt_embeds"] for each in pieces], dim=1)}
    torch.testing.assert_close(read_entry(prepared.cache.text(caption)), joined)
    torch.testing.assert_close(read_entry(prepared.cache.text("a picture")), stock_text(pipeline, family, "a picture"))
    assert {each.inputs.text["prompt_embeds"].shape[1] for each in prepared.batch()} == {6, 18}
    assert prepared.recipe.journal.changes[0].revision.truncated_captions == 1


def test_a_long_prompt_is_guided_against_a_short_negative_one(models, make_spec, tmp_path):
    settings = ("model.max_text_tokens=12", f"validation.prompts=[{' '.join(CHUNKS)}]", "validation.guidance=3")
    prepared, pipeline = prepare_run(make_spec(*settings, family="sd"), tmp_path), stock_pipeline(models["sd"])
    long = torch.cat([stock_text(pipeline, "sd", chunk)["prompt_embeds"] for chunk in CHUNKS], dim=1)
    short, unet = stock_text(pipeline, "sd", "")["prompt_embeds"], pipeline.unet.forward

    def separately(latents, step, **unused):
        return (torch.cat([unet(latents[:1], step, text).sample for text in (short, long)]),)

    (image,) = prepared.validate(prepared.load_state(), 0, list(prepared.spec.validation.prompts)).images

    pipeline.unet.forward = separately
    stock = pipeline("", num_inference_steps=2, guidance_scale=3, generator=torch.Generator().manual_seed(42)).images[0]
    assert np.abs(np.asarray(Image.open(tmp_path / image.artifact.name), dtype=int) - stock).max() <= 1


@pytest.mark.parametrize("family", CLIP_FAMILIES)
def test_the_text_adapters_gradient_is_that_of_peft_in_the_stock_pipeline(family, models, make_spec, tmp_path):
    caption = "a red fox"
    settings = (f"datasets[0].caption={caption}", "caption_dropout=0", "batch_size=3", "lora.rank=2")
    prepared = prepare_run(make_spec(*TRAINED, *settings, family=family), tmp_path)
    state, batch, pipeline = prepared.load_state(), prepared.batch(), stock_pipeline(models[family])
    for name, ours in state.modules.text_encoders.items():
        layers = [path for path, layer in ours.named_modules() if hasattr(layer, "lora_A")]
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=layers), getattr(pipeline, name))
        getattr(pipeline, name).load_state_dict(ours.state_dict())
    stock = Modules({name: getattr(pipeline, name) for name in state.modules})

    compute_gradient(state, batch)

    for one in single_samples(batch):
        one.inputs.text.update(stock_text(pipeline, family, caption))
        ((prepared.model.family.denoise(stock, one.inputs) - one.targets).square().mean() / 3).backward()
    ours = {name: weight.grad for name, weight in state.parameters.items() if name.startswith("text_encoder")}
    torch.testing.assert_close(ours, {name: stock.get_parameter(name).grad for name in ours}, rtol=1e-3, atol=1e-7)
    assert {name.partition(".")[0] for name, each in ours.items() if each is not None and each.any()} == set(
        state.modules.text_encoders
    )


@pytest.mark.slow_unless(family=["sdxl"])
@pytest.mark.parametrize("family", CLIP_FAMILIES)
def test_validation_shows_what_the_export_gives_with_its_text_adapters(family, models, make_spec, tmp_path):
    settings = ("validation={prompts: a red fox, inference_steps: 2, guidance: 1}", "lora.text_learning_rate=0.1")
    exported = train(make_spec(*TRAINED, *settings, family=family), tmp_path)
    pipeline = with_lora(stock_pipeline(models[family]), exported)

    def difference():
        options = stock_options(family) | {"generator": torch.Generator().manual_seed(42)}
        stock = pipeline(prompt="a red fox", num_inference_steps=2, **options).images[0]
        ours = Image.open(tmp_path / "validations" / "step-000004" / "00-a-red-fox.png")
        return np.abs(np.asarray(ours, dtype=int) - stock).max()

    assert difference() <= 1
    pipeline.text_encoder.disable_adapters()
    assert difference() > 1


def test_a_run_with_all_that_concerns_text_resumes_on_the_same_bits_whoever_looks(other_images, make_spec, tmp_path):
    caption = "datasets[0].caption=a, red fox, blue, owl, picture"
    settings = (*TRAINED, caption, "datasets[0].shuffle_tags=true", "datasets[0].tag_dropout=0.4", "checkpoint.every=2")
    settings += ("model.max_text_tokens=12", "model.clip_skip=1", "precision=bf16", "gradient_checkpointing=always")
    looking = ("validation.prompts=[a fox]", "validation.every=1", f"validation.datasets=[{other_images}]")
    spec = make_spec(*settings, *looking, family="sdxl")
    unbroken = trained_bytes(spec, tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "step-000004")

    assert trained_bytes(spec, tmp_path / "run") == unbroken
    assert trained_bytes(make_spec(*settings, family="sdxl"), tmp_path / "unseen") == unbroken


@pytest.mark.parametrize(
    ("family", "override", "code"),
    [
        ("pixart-sigma", "lora.text_encoders=true", "FAMILY_UNSUPPORTED"),
        ("sd", "model.clip_skip=3", "OUT_OF_RANGE"),
        ("qwen-image-edit", "datasets[0].shuffle_tags=true", "FAMILY_UNSUPPORTED"),
    ],
)
def test_a_text_setting_that_does_not_fit_is_refused_with_a_fix(family, override, code, make_spec, tmp_path):
    problem = problem_of(check, make_spec(override, family=family), tmp_path)

    assert problem.code == code
    assert check(make_spec(override, *problem.overrides, family=family), tmp_path).family == family
