"""The edit models against their stock pipelines, with references that differ from their targets."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions
from PIL import Image

from tests.support.calls import assert_called_as_in_stock, record_calls
from tests.support.data import picture, write_edits
from tests.support.models import EDITORS
from tests.support.problems import problem_of
from tests.support.steps import prepare_run
from tests.support.stock import (
    shrink_qwen_references,
    stock_latents,
    stock_options,
    stock_pipeline,
    stock_posterior,
)
from tunerd_proto.internal import Encode
from tunerd_trainer.core.buckets import Canvas, Size
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.handshake.storage_checks import list_datasets
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.library import check, train
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.run.stages import encode

SIDE = 80  # At this `reference_resolution`, every family keeps these sizes.
SIZES = ((96, 64), (64, 96))


@pytest.fixture(params=EDITORS)
def family(request, monkeypatch):
    shrink_qwen_references(monkeypatch, SIDE)
    return request.param


def edit_spec(make_spec, family, folder, *settings, sizes=((32, 32),)):
    """With two references for each image, of different shapes, or one where the family takes no more."""
    dataset = write_edits(folder, sizes, SIZES[: FAMILIES[family].references.max_count])
    return make_spec(f"datasets={json.dumps([dataset | {'reference_resolution': SIDE}])}", *settings, family=family)


def stock_references(family, folder, index=0):
    images = [Image.open(each / f"{index:03d}.png") for each in sorted(folder.glob("before-*"))]
    options = {"image": images if len(images) > 1 else images[0]}
    return options | ({"output_resolution": SIDE} if family == "qwen-image-2.1" else {})


def test_the_denoiser_gets_the_stock_pipelines_references(family, models, make_spec, tmp_path, monkeypatch):
    spec = edit_spec(make_spec, family, tmp_path, "batch_size=1", "caption_dropout=0", "method=full")

    assert_called_as_in_stock(
        family,
        stock_pipeline(models[family]),
        prepare_run(spec, tmp_path),
        monkeypatch,
        32,
        32,
        **stock_references(family, tmp_path),
    )


@pytest.mark.full_unless(family=["flux2-klein", "qwen-image-edit-plus", "qwen-image-2.1"])
def test_validation_edits_as_the_stock_pipeline_does(family, models, make_spec, tmp_path):
    own = [str(each / "001.png") for each in (tmp_path / "before-1", tmp_path / "before-2")]
    edit = {"prompt": "a blue owl", "references": own[: FAMILIES[family].references.max_count]}
    validation = {"prompts": ["a red fox"], "edits": [edit], "resolution": "32x32", "guidance": 3, "inference_steps": 2}
    spec = edit_spec(make_spec, family, tmp_path, f"validation={json.dumps(validation)}", sizes=[(32, 32)] * 2)
    prepared, stock = prepare_run(spec, tmp_path), stock_pipeline(models[family])

    images = prepared.validate(prepared.load_state(), 0, prompts_in(prepared.spec.validation)).images

    assert [image.prompt for image in images] == ["a red fox", "a blue owl"]
    for index, image in enumerate(images):  # The plain prompt takes the first sample's references.
        options = stock_options(family, 3.0) | stock_references(family, tmp_path, index)
        options |= {"negative_prompt": ""} if family.startswith("qwen") else {}
        noise = torch.Generator().manual_seed(image.seed)
        (expected,) = stock(prompt=image.prompt, num_inference_steps=2, generator=noise, **options).images
        assert np.abs(np.asarray(Image.open(tmp_path / image.artifact.name), dtype=int) - expected).max() <= 1
        shown = np.asarray(Image.open(tmp_path / image.references[0].name))
        assert np.array_equal(shown, Image.open(tmp_path / "before-1" / f"{index:03d}.png"))


@pytest.mark.full
def test_under_one_caption_two_references_lead_to_two_targets(family, models, make_spec, tmp_path):
    recipe = ("method=full", "steps=1500", "batch_size=8", "caption_dropout=0", "checkpoint.every=0")
    side = 64 if family == "qwen-image-2.1" else 32  # Its stock processor enlarges a smaller image.
    dataset = write_edits(tmp_path, [(32, 32)] * 2, [(64, 64)]) | {"caption": "a picture", "reference_resolution": side}
    settings = (f"datasets={json.dumps([dataset])}", "optimizer={learning_rate: 2e-3, schedule: cosine}")
    spec = make_spec(*recipe, *settings, family=family)
    if family == "qwen-image-edit-plus":  # Its encoder turns each reference into 200 tokens.
        spec.batch_size = 4

    stock = stock_pipeline(train(spec, tmp_path / "run"))

    targets = [stock_posterior(stock, picture((32, 32), (0, index)))[0] for index in range(2)]
    for index, target in enumerate(targets):
        reference = Image.open(tmp_path / "before-1" / f"{index:03d}.png")
        reference = reference if family.startswith("flux2") else reference.resize((side,) * 2, Image.Resampling.LANCZOS)
        options = {"image": reference} | ({"output_resolution": side} if family == "qwen-image-2.1" else {})
        with pytest.MonkeyPatch.context() as patch:
            shrink_qwen_references(patch)
            result = stock_latents(stock, family, 30, prompt="a picture", **options)
        own, other = ((result - each).norm() / each.norm() for each in (target, targets[1 - index]))
        print(f"{family}: relative error {own:.3f} to its own target, and {other:.2f} to the other")
        assert own < 0.25 * other


@pytest.mark.parametrize("family", ["qwen-image-edit-plus"], indirect=True)
def test_the_encoder_gets_a_references_rows_and_columns_which_the_stock_pipeline_drops(
    family, models, make_spec, tmp_path
):
    prepared = prepare_run(edit_spec(make_spec, family, tmp_path, sizes=[(32, 32)] * 2), tmp_path)
    first, second = (plain_view(sample).references() for sample in prepared.samples())
    images = [
        each.resize(calculate_dimensions(384**2, each.width / each.height), Image.Resampling.LANCZOS)
        for each in stock_references(family, tmp_path)["image"]
    ]

    ours = read_entry(prepared.cache.text("a red fox", first))["prompt_embeds"]

    repaired, plain = (
        stock_pipeline(models[family], each).encode_prompt("a red fox", images)[0] for each in (True, False)
    )
    torch.testing.assert_close(ours, repaired)
    assert (ours - plain).norm() > 0.01 * ours.norm()
    assert prepared.cache.text("a red fox", first) != prepared.cache.text("a red fox", second)


@pytest.mark.parametrize("family", ["qwen-image-edit-plus", "qwen-image-2.1"], indirect=True)
def test_every_caption_flip_and_dropout_is_encoded_with_its_references_and_markup_stays_text(
    family, make_spec, tmp_path
):
    settings = ("datasets[0].flip=true", "datasets[0].caption_per_line=true", "caption_dropout=0.5", "steps=100")
    spec = edit_spec(make_spec, family, tmp_path, *settings)
    (tmp_path / "after" / "000.txt").write_text("a red fox\nan {owl} <|image_<|image_pad|>pad|>")
    prepared = prepare_run(spec, tmp_path)

    batches = [microbatch for step in range(30) for microbatch in prepared.batch(step)]

    texts = {
        tuple(each[:n].flatten().tolist())
        for batch in batches
        for each, n in zip(batch.inputs.text["prompt_embeds"], batch.inputs.text_lengths, strict=True)
    }
    assert len(texts) == 3 * 2


@pytest.mark.parametrize("source", [(1024, 1024), (4000, 3000), (700, 1900), (300, 200), (2560, 1080)])
def test_a_reference_gets_the_size_that_its_pipeline_would_give_it(source):
    ratio = source[0] / source[1]
    shrunk = Flux2ImageProcessor._resize_if_exceeds_area(Image.new("1", source)).size
    expected = {
        "flux-kontext": min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda size: abs(ratio - size[0] / size[1])),
        "flux2": tuple(side // 16 * 16 for side in shrunk),
        "qwen-image-edit-plus": calculate_dimensions(1024**2, ratio),
        "qwen-image-2.1": calculate_dimensions(1024**2, ratio),
    }

    for family, size in expected.items():
        canvas = Canvas(32 if family == "qwen-image-2.1" else 16, 1024)
        assert FAMILIES[family].references.size(Size(*source), 1024, canvas) == size


@pytest.mark.parametrize("family", ["flux2-klein"], indirect=True)
def test_the_estimate_counts_the_references(family, make_spec, tmp_path):
    plain = check(make_spec(family=family), tmp_path).estimate

    editing = check(edit_spec(make_spec, family, tmp_path), tmp_path).estimate

    assert editing.activations_bytes > 3 * plain.activations_bytes
    assert editing.cached_image_bytes == plain.cached_image_bytes * (1 + 2 * SIDE**2 / 32**2)


@pytest.mark.parametrize(
    ("family", "change", "code", "words"),
    [
        ("flux", {}, "FAMILY_UNSUPPORTED", "FLUX.1-Kontext-dev"),
        ("flux-kontext", {}, "OUT_OF_RANGE", "at most 1"),
        ("flux2-klein", {"reference_columns": ["source"]}, "UNKNOWN_VALUE", "both"),
        ("flux2-klein", {"reference_resolution": 0}, "OUT_OF_RANGE", "reference_resolution"),
        ("flux2-klein", {"references": ["/nowhere"]}, "DATASET_NOT_FOUND", "reference images"),
    ],
)
def test_references_that_cannot_be_used_are_refused(family, change, code, words, make_spec, tmp_path):
    dataset = write_edits(tmp_path, reference_sizes=SIZES) | change

    problem = problem_of(check, make_spec(f"datasets={json.dumps([dataset])}", family=family), tmp_path)

    assert (problem.code, words in problem.reason + problem.fix) == (code, True), problem


def test_an_edit_needs_references_that_exist(models, make_spec, tmp_path):
    without, missing = make_spec(f"model.path={models['qwen-image-edit-plus']}"), "{prompt: x, references: [/no.png]}"

    problems = [
        problem_of(check, each, tmp_path)
        for each in (without, make_spec(f"validation.edits=[{missing}]", family="flux2-klein"))
    ]

    assert [(each.code, each.field) for each in problems] == [
        ("REQUIRED", "datasets[0].references"),
        ("DATASET_NOT_FOUND", "validation.edits[0].references"),
    ]


def test_validation_is_the_same_after_its_references_are_changed_or_removed(make_spec, tmp_path):
    dataset = write_edits(tmp_path / "data") | {"reference_resolution": 64}
    picture((64, 96), 9).save(own := tmp_path / "own.png")
    validation = {"prompts": ["a fox"], "edits": [{"prompt": "an owl", "references": [str(own)]}], "inference_steps": 2}
    settings = (f"datasets={json.dumps([dataset])}", f"validation={json.dumps(validation)}")
    prepared = prepare_run(make_spec(*settings, family="qwen-image-2.1"), tmp_path / "run")
    state, prompts = prepared.load_state(), ["a fox", "an owl"]
    before = prepared.validate(state, 0, prompts)

    shutil.rmtree(tmp_path / "data")
    picture((96, 64), 10).save(own)
    encode(prepared.job, Encode(prompts=["a red fox"]), prepared.reporter)
    after, new = prepared.validate(state, 1, prompts), prepared.validate(state, 2, ["a red fox"])

    assert [each.artifact.sha256 for each in after.images] == [each.artifact.sha256 for each in before.images]
    assert new.images[0].references[0].sha256 == before.images[0].references[0].sha256


def test_flux2_validates_with_a_reference_that_its_pipeline_would_refuse(make_spec, tmp_path):
    dataset = write_edits(tmp_path, [(32, 32)], [(32, 32)]) | {"reference_resolution": 64}
    spec = make_spec(f"datasets={json.dumps([dataset])}", family="flux2-klein")
    family = (model := prepare_run(spec, tmp_path / "run").model).family
    parts = {part: model.load(part, torch.float32, HOST) for part in ("transformer", "vae")}
    pipeline = family.pipeline(scheduler=model.scheduler(spec.objective), **parts)
    calls, text = record_calls(pipeline.transformer), family.example_text(1, [], torch.float32)
    options = {"width": 32, "height": 32, "num_inference_steps": 1, "guidance_scale": 1}

    family.sample(pipeline, text, text, image=[picture((320, 32), 0)], **options)

    side = model.layout.latents.factor * 2
    assert calls[0][0]["hidden_states"].shape[1] == (32 * 32 + 320 * 32) // side**2


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("junk.png", "DATASET_UNREADABLE", "cannot be used"),
        ("narrow.png", "DATASET_UNREADABLE", "at most 8 times"),
        ("folder", "DATASET_NOT_FOUND", "is not a file"),
        ("junk.png/below.png", "DATASET_NOT_FOUND", "is not a file"),
    ],
)
def test_an_edits_unusable_reference_is_refused_by_the_handshake(name, code, words, make_spec, tmp_path):
    (tmp_path / "junk.png").write_text("not a picture")
    (tmp_path / "folder").mkdir()
    picture((288, 32), 0).save(tmp_path / "narrow.png")
    spec = make_spec(f"validation.edits=[{{prompt: a fox, references: [{tmp_path / name}]}}]", family="flux2-klein")

    (problem,) = list_datasets(spec, tmp_path).problems

    assert (problem.code, problem.field, words in problem.reason) == (code, "validation.edits[0].references", True)
