"""Prior preservation against the base model's prediction, and class images that the run generates."""

import shutil

import pytest
import torch

from tests.support.problems import problem_of
from tests.support.steps import prepare_run, single_samples, trained_bytes
from tests.support.stock import denoiser_of, stock_options, stock_pipeline
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.library import check
from tunerd_trainer.models.modules import Modules

GENERATED = "generate: 2, caption: a fox, prior_preservation: 1"


def with_classes(images, keys):
    return f"datasets=[{{path: {images}, resolution: 32x32}}, {{{keys}}}]"


@pytest.mark.parametrize(("family", "more"), [("sd3", "method=dora"), ("sd", "lora.text_encoders=true")])
def test_class_images_are_trained_toward_the_stock_models_prediction(
    family, more, images, other_images, models, make_spec, tmp_path
):
    keys = f"path: {other_images}, resolution: 32x32, prior_preservation: 0.5, prior_target: base"
    prepared = prepare_run(make_spec(with_classes(images, keys), more, "batch_size=14", family=family), tmp_path)
    state, batch, pipeline = prepared.load_state(), prepared.batch(), stock_pipeline(models[family])
    stock = Modules({name: getattr(pipeline, name) for name in state.modules})
    optimizer_step(state, batch, 3e-2)
    subject, prior = (
        [one for one in single_samples(batch) if one.targets_base == is_prior] for is_prior in (False, True)
    )
    predict = prepared.model.family.predict
    errors = torch.cat([predict(state.modules, one.inputs) - one.targets for one in subject])
    drift = torch.cat([predict(state.modules, one.inputs) - predict(stock, one.inputs) for one in prior])

    loss = optimizer_step(state, batch, 0).loss

    assert stock.denoiser is denoiser_of(pipeline)
    assert len(prior) == 7
    assert drift.square().mean() > 1e-3
    assert 2 * loss == pytest.approx((errors.square().mean() + 0.5 * drift.square().mean()).item(), rel=1e-5)


@pytest.mark.slow_unless(family=["sd"])
@pytest.mark.parametrize("family", ["sd", "flux", "z-image"])
def test_generated_class_images_are_the_stock_pipelines_for_seeds_from_1(family, images, models, make_spec, tmp_path):
    pipeline, options = stock_pipeline(models[family]), stock_options(family)
    del options["guidance_scale"]
    (saved := tmp_path / "saved").mkdir()
    for seed in (1, 2):
        noise = torch.Generator().manual_seed(seed)
        pipeline("a fox", num_inference_steps=30, generator=noise, **options).images[0].save(saved / f"{seed}.png")
    from_files = f"path: {saved}, resolution: 32x32, caption: a fox, prior_preservation: 1"

    runs = [
        prepare_run(make_spec(with_classes(images, keys), "steps=7", family=family), tmp_path / name)
        for name, keys in (("ours", GENERATED), ("theirs", from_files))
    ]

    ours, theirs = (
        [read_entry(run.cache.image(plain_view(sample).crops()[0])) for sample in run.samples()[7:]] for run in runs
    )
    assert len(ours) == 2
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)


def test_lost_class_images_are_generated_again_and_the_run_ends_on_the_same_bits(images, scorer, make_spec, tmp_path):
    scored = ("validation.prompts=[a fox]", f"validation.scorer={scorer}", "validation.drift_prompts=[a owl]")
    classes = with_classes(images, f"{GENERATED}, flip: true, prior_target: base")
    spec, events = make_spec(classes, "lora.text_encoders=true", "checkpoint.every=2", *scored), []
    unbroken = trained_bytes(spec, tmp_path, on_event=events.append)
    shutil.rmtree(tmp_path / "checkpoints" / "step-000004")
    shutil.rmtree(tmp_path / "cache" / "latents")

    assert trained_bytes(spec, tmp_path) == unbroken
    assert {event.warning.code for event in events} <= {"", "NO_IMPROVEMENT"}  # The scorer passes over them.


def test_another_denoiser_does_not_get_the_cached_class_images(images, make_spec, tmp_path):
    runs = [
        prepare_run(make_spec(with_classes(images, GENERATED), each), tmp_path / each[-4:], cache=tmp_path / "cache")
        for each in ("model.quantization=none", "model.quantization=int8-quanto", "method=full")
    ]

    plain, quantized, full = (run.cache.image(plain_view(run.samples()[7]).crops()[0]) for run in runs)
    assert quantized != plain == full


@pytest.mark.parametrize(
    ("keys", "more", "code"),
    [
        ("generate: 2, caption: a fox", (), "REQUIRED"),
        ("generate: 2, prior_preservation: 1", (), "REQUIRED"),
        ("generate: 0, caption: a fox, prior_preservation: 1", (), "OUT_OF_RANGE"),
        (f"{GENERATED}, path: IMAGES", (), "UNKNOWN_VALUE"),
        (f"{GENERATED}, alpha_mask: true", (), "UNKNOWN_VALUE"),
        (f"{GENERATED}, prior_target: base", ("method=full",), "WRONG_METHOD"),
        ("path: IMAGES, prior_target: base", (), "REQUIRED"),
    ],
)
def test_class_images_that_cannot_work_are_refused_with_a_fix(keys, more, code, images, make_spec, tmp_path):
    settings = (with_classes(images, keys.replace("IMAGES", str(images))), *more, "datasets[1].resolution=32x32")

    problem = problem_of(check, make_spec(*settings), tmp_path)

    assert problem.code == code
    assert check(make_spec(*settings, *problem.overrides), tmp_path).images > 7


@pytest.mark.parametrize(("family", "more"), [("sd", "method=controlnet"), ("qwen-image-edit", "method=lora")])
def test_a_model_that_needs_paired_images_cannot_generate_them(family, more, images, make_spec, tmp_path):
    spec = make_spec(more, *[f"datasets[0].conditioning={images}"] * (family == "sd"), family=family)
    spec.datasets.add(generate=2, caption="a fox", prior_preservation=1)

    assert problem_of(check, spec, tmp_path).field == "datasets[1].generate"


def test_a_model_that_takes_no_text_generates_without_a_caption(images, make_spec, tmp_path):
    spec = make_spec(with_classes(images, "generate: 2, prior_preservation: 1"), "steps=7", family="ddpm")

    prepared = prepare_run(spec, tmp_path)

    first, second = (read_entry(prepared.cache.image(plain_view(each).crops()[0])) for each in prepared.samples()[7:])
    assert not torch.equal(first["mean"], second["mean"])
