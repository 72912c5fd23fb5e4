"""Each family against its stock diffusers pipeline."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from tests.support.calls import assert_called_as_in_stock, record_calls
from tests.support.data import CASES, picture, write_images
from tests.support.models import ALWAYS_EDITING, WITHOUT_BIASES, text_tokens
from tests.support.steps import prepare_run
from tests.support.stock import (
    denoiser_of,
    shrink_qwen_references,
    stock_options,
    stock_pipeline,
    stock_posterior,
)
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.families.f_lite.denoiser import DiT
from tunerd_trainer.models.modules import blocks_of

WIDTH, HEIGHT, PROMPT = 64, 32, "a red fox"


def one_image(folder, size=(WIDTH, HEIGHT)):
    return f"datasets=[{{path: {write_images(folder / 'data', [size])}, resolution: {WIDTH}x{HEIGHT}}}]"


def own_reference(family, monkeypatch):
    """The settings with which the image is its own reference at its own size, here and in the stock pipeline."""
    shrink_qwen_references(monkeypatch, side=45)
    return ["datasets[0].reference_resolution=45"] if family in ALWAYS_EDITING else []


def test_the_denoiser_gets_the_stock_pipelines_arguments(family, models, make_spec, tmp_path, monkeypatch):
    options, size = {"guidance_scale": 2.5} if family in ("flux", "flux-kontext", "flux2") else {}, (WIDTH, HEIGHT)
    if family == "sdxl":  # A 152 x 64 source is scaled to 76 x 32, and 6 pixels are cut from its left.
        options, size = {"original_size": (64, 152), "crops_coords_top_left": (0, 6)}, (152, 64)
    settings = (one_image(tmp_path, size), "batch_size=1", "caption_dropout=0", "model.embedded_guidance=2.5")
    spec = make_spec(*settings, *own_reference(family, monkeypatch), "method=full", family=family)

    assert_called_as_in_stock(
        family, stock_pipeline(models[family]), prepare_run(spec, tmp_path), monkeypatch, WIDTH, HEIGHT, **options
    )


def test_no_encoded_caption_is_larger_than_the_configs_say_and_captions_differ(family, make_spec, tmp_path):
    captions = [PROMPT, "a blue owl", "a red fox " * 100]
    prepared = prepare_run(make_spec(f"validation.prompts={captions}", family=family), tmp_path)
    references = plain_view(prepared.samples()[0]).references()

    *short, long = (read_entry(prepared.cache.text(caption, references)) for caption in captions)

    largest = prepared.model.family.example_text(1, [crop.bucket for crop in references], torch.float32)
    assert long.keys() == largest.keys()
    for name, tensor in long.items():
        assert tensor.shape[2:] == largest[name].shape[2:]
        assert 0 <= largest[name].shape[1] - tensor.shape[1] <= (16 if "-edit" in family or "2.1" in family else 0)
    assert family == "ddpm" or not torch.equal(*(each["prompt_embeds"] for each in short))


def test_latents_are_on_the_scale_that_the_stock_pipeline_decodes(family, models, make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(WIDTH, HEIGHT)])
    prepared = prepare_run(
        make_spec(f"datasets=[{{path: {data}, resolution: {WIDTH}x{HEIGHT}}}]", family=family), tmp_path
    )
    (view, _) = prepared.first_plan().batch(0)

    mean, std = stock_posterior(stock_pipeline(models[family]), picture((WIDTH, HEIGHT), (0, 0)))

    cached = read_entry(prepared.cache.image(view.crops()[0]))
    torch.testing.assert_close(cached["mean"], mean[0])
    torch.testing.assert_close(cached["std"], std[0])


def test_validation_generates_what_the_stock_pipeline_does(family, models, make_spec, tmp_path, monkeypatch):
    validation = f"{{prompts: [{PROMPT}], negative_prompt: a picture, guidance: 4, inference_steps: 2}}"
    settings = (one_image(tmp_path), *own_reference(family, monkeypatch), f"validation={validation}", "seed=7")
    prepared, stock = prepare_run(make_spec(*settings, family=family), tmp_path), stock_pipeline(models[family])

    drawn = prepared.validate(prepared.load_state(), 0, [PROMPT])

    options = stock_options(family, 4.0, "a picture", WIDTH, HEIGHT) | {"generator": torch.Generator().manual_seed(7)}
    if family == "flux2-klein":
        options["negative_prompt_embeds"] = stock.encode_prompt("a picture", max_sequence_length=text_tokens(family))[0]
    (expected,) = stock(prompt=PROMPT, num_inference_steps=2, output_type="pil", **options)[0]
    ours = np.asarray(Image.open(tmp_path / drawn.images[0].artifact.name), dtype=int)
    assert np.abs(ours - np.asarray(expected)).max() <= 1
    assert ours.std() > 5


@pytest.mark.parametrize(
    ("precision", "method"), [("bf16", "lora"), ("fp16", "dora"), ("fp16", "full"), ("bf16", "bitfit")]
)
@pytest.mark.full_unless(family=["flux", "f-lite"])
def test_half_precision_trains_fp32_weights_and_validates(family, precision, method, make_spec, tmp_path):
    method = "full" if method == "bitfit" and family in WITHOUT_BIASES else method
    prepared = prepare_run(make_spec(f"precision={precision}", f"method={method}", family=family), tmp_path)
    state = prepared.load_state()
    before = {name: weight.clone() for name, weight in state.parameters.items()}
    calls = record_calls(state.modules.denoiser)

    report = optimizer_step(state, prepared.batch(), 1e-3)
    prepared.validate(state, 1, [""])

    half = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert not report.skipped
    assert calls[0][1][0].dtype == half
    assert {weight.dtype for weight in state.parameters.values()} == {torch.float32}
    in_fp32 = set(getattr(state.modules.denoiser, "_keep_in_fp32_modules", None) or ())  # As diffusers loads it.
    weights = (each for name, each in state.modules.denoiser.named_parameters() if in_fp32.isdisjoint(name.split(".")))
    assert {each.dtype for each in weights if not each.requires_grad and each.ndim > 1} <= {half}
    assert any(not torch.equal(before[name], weight) for name, weight in state.parameters.items())


@pytest.mark.parametrize("name", ["reference", "reference-with-biases"])
def test_f_lites_denoiser_gives_the_published_models_output(name):
    with safe_open(CASES / "f-lite" / f"{name}.safetensors", "pt") as file:
        tensors, config = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()["config"]  # noqa: SIM118
    denoiser = DiT(**json.loads(config))
    denoiser.load_state_dict({key[8:]: each for key, each in tensors.items() if key.startswith("weights.")})

    output = denoiser(*(tensors[f"input.{name}"] for name in ("latents", "context", "t")))

    torch.testing.assert_close(output, tensors["output"], rtol=0, atol=1e-4)


def test_a_published_pixart_names_the_forerunner_of_its_class(models, make_spec, tmp_path):
    folder = shutil.copytree(models["pixart-sigma"], tmp_path / "model")
    for path in (folder / "model_index.json", folder / "transformer" / "config.json"):
        path.write_text(path.read_text().replace("PixArtTransformer2DModel", "Transformer2DModel"))

    prepared = prepare_run(make_spec(f"model.path={folder}", family="pixart-sigma"), tmp_path / "run")

    assert type(prepared.load_state().modules.denoiser).__name__ == "PixArtTransformer2DModel"


def test_the_facts_name_the_blocks_that_diffusers_repeats(family, models):
    denoiser = denoiser_of(stock_pipeline(models[family]))
    classes = {
        module: type(module).__name__
        for name, module in denoiser.named_modules()
        if not re.search("samplers|text_fusion", name)
    }

    blocks = blocks_of(denoiser, FAMILIES[family].blocks)

    assert blocks
    assert set(blocks) == {
        each for each in classes if re.fullmatch(r"(\w+Transformer)?Block|ResnetBlock2D", classes[each])
    }
