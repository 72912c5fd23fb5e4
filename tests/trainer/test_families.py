"""Each family against its stock diffusers pipeline."""

import inspect
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from tests.support.data import CASES, picture, write_images
from tests.support.steps import prepare_run
from tests.support.stock import denoiser_of, stock_latents, stock_options, stock_pipeline, stock_posterior, unpacked
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.families.f_lite.denoiser import DiT
from tunerd_trainer.models.modules import blocks_of
from tunerd_trainer.models.objectives import Example

WIDTH, HEIGHT, PROMPT = 48, 32, "a red fox"


def record_calls(module):
    """The arguments of each forward call by name, defaults included, and its output."""
    calls = []

    def record(module, args, kwargs, output):
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        calls.append((bound.arguments, output if torch.is_tensor(output) else output[0]))

    module.register_forward_hook(record, with_kwargs=True)
    return calls


def assert_same(ours, stock, name):
    if isinstance(stock, dict) and stock:
        assert ours.keys() == stock.keys()
        for key in stock:
            assert_same(ours[key], stock[key], key)
    elif isinstance(stock, torch.Tensor):
        expected = stock.expand(1) if stock.ndim == 0 else stock
        torch.testing.assert_close(
            ours, expected.to(ours.dtype), rtol=1e-6, atol=1e-6, msg=lambda why: f"{name}: {why}"
        )
    else:
        assert (ours or None) == (stock or None), name


def test_the_denoiser_gets_the_stock_pipelines_arguments(family, models, make_spec, tmp_path, monkeypatch):
    stock = stock_pipeline(models[family])
    stock_calls, options = record_calls(denoiser_of(stock)), {}
    if family == "flux":
        options["guidance_scale"] = 2.5
    if family == "sdxl":  # A 120 x 64 source is scaled to 60 x 32, and 6 pixels are cut from its left.
        options |= {"original_size": (64, 120), "crops_coords_top_left": (0, 6)}
    stock_latents(stock, family, 3, WIDTH, HEIGHT, **options)
    expected, stock_output = stock_calls[1]
    noisy = unpacked(family, next(iter(expected.values())), WIDTH, HEIGHT)[0].numpy()
    timesteps = 1000 * stock.times if family == "f-lite" else stock.scheduler.timesteps
    example = Example(noisy, timesteps[1].item(), np.zeros_like(noisy))

    data = write_images(tmp_path / "data", [(120, 64)])
    overrides = [f"datasets=[{{path: {data}, resolution: {WIDTH}x{HEIGHT}}}]", "batch_size=1", "caption_dropout=0"]
    prepared = prepare_run(make_spec(*overrides, "method=full", "model.embedded_guidance=2.5", family=family), tmp_path)
    objective = type(prepared.model.family.objective(prepared.spec.objective))
    monkeypatch.setattr(objective, "add_noise", lambda *arguments: example)  # The stock pipeline's latent and time.
    state = prepared.load_state()
    our_calls = record_calls(state.modules.denoiser)
    (microbatch,) = prepared.batch()
    prediction = prepared.model.family.denoise(state.modules, microbatch.to(prepared.placement).inputs)

    assert_same(our_calls[0][0], expected, "arguments")
    torch.testing.assert_close(
        prediction, unpacked(family, stock_output, WIDTH, HEIGHT)[:, : len(noisy)], rtol=1e-4, atol=1e-5
    )


def test_the_text_shapes_known_from_configs_are_those_encoded(family, make_spec, tmp_path):
    prepared = prepare_run(make_spec(family=family), tmp_path)

    encoded = {name: tuple(tensor.shape[1:]) for name, tensor in read_entry(prepared.cache.text("")).items()}

    assert prepared.model.family.text_shapes() == encoded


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


def test_validation_generates_what_the_stock_pipeline_does(family, models, make_spec, tmp_path):
    settings = (
        f"validation.resolution={WIDTH}x{HEIGHT}",
        "validation.guidance=4",
        f"validation.prompts={PROMPT}",
        "seed=7",
        "validation.negative_prompt=a blue owl",
    )
    prepared = prepare_run(make_spec(*settings, family=family), tmp_path)

    drawn = prepared.validate(prepared.load_state(), 0, [PROMPT])

    options = stock_options(family) | {"guidance_scale": 4.0, "generator": torch.Generator("cpu").manual_seed(7)}
    options |= {} if family == "flux" else {"negative_prompt": "a blue owl"}
    (expected,) = stock_pipeline(models[family])(
        PROMPT, width=WIDTH, height=HEIGHT, num_inference_steps=2, **options
    ).images
    ours = np.asarray(Image.open(tmp_path / drawn.images[0].artifact.name), dtype=int)
    assert np.abs(ours - np.asarray(expected)).max() <= 1
    assert ours.std() > 5


@pytest.mark.parametrize(
    ("precision", "method"), [("bf16", "lora"), ("fp16", "dora"), ("fp16", "full"), ("bf16", "bitfit")]
)
@pytest.mark.full_unless(family=["flux", "f-lite"])
def test_half_precision_trains_fp32_weights_and_validates(family, precision, method, make_spec, tmp_path):
    prepared = prepare_run(make_spec(f"precision={precision}", f"method={method}", family=family), tmp_path)
    state = prepared.load_state()
    before = {name: weight.clone() for name, weight in state.parameters.items()}
    calls = record_calls(state.modules.denoiser)

    report = optimizer_step(state, prepared.batch(), 1e-3)
    prepared.validate(state, 1, [""])

    half = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert not report.skipped
    assert calls[0][1].dtype == half
    assert {weight.dtype for weight in state.parameters.values()} == {torch.float32}
    assert {each.dtype for each in state.modules.denoiser.parameters() if not each.requires_grad and each.ndim > 1} <= {
        half
    }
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
    classes = {module: type(module).__name__ for name, module in denoiser.named_modules() if "samplers" not in name}

    blocks = blocks_of(denoiser, FAMILIES[family].blocks)

    assert blocks
    assert set(blocks) == {
        each for each in classes if re.fullmatch(r"(\w+Transformer)?Block|ResnetBlock2D", classes[each])
    }
