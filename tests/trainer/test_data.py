"""From files to the cache."""

import shutil
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.data import CAPTIONS, write_images
from tests.support.steps import prepare_run
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.manifest import Manifest
from tunerd_trainer.library import train
from tunerd_trainer.problems import ProblemError


def entries(cache, kind):
    return {path: path.read_bytes() for path in (cache / kind).glob("*/*")}


def first_revision(prepared):
    return prepared.recipe.journal.changes[0].revision


def test_every_image_is_in_the_manifest_or_named(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)] * 5)
    (data / "000.png").write_bytes(b"<html>")
    (data / "001.png").write_bytes((data / "001.png").read_bytes()[:200])
    (data / "002.txt").unlink()
    (data / "003.txt").write_bytes("caf\xe9\r\nfox".encode("cp1252"))
    (data / "._004.png").write_bytes(b"litter")
    (data / "loop").symlink_to(data)
    before, events = {path: path.read_bytes() for path in data.glob("*.*")}, []

    with pytest.raises(ProblemError, match=r"3 of the 5 images .* --set datasets\[0\].max_skipped=1"):
        prepare_run(make_spec(f"datasets[0].path={data}"), tmp_path / "run")
    spec = make_spec(f"datasets[0].path={data}", "datasets[0].max_skipped=0.6")
    prepared = prepare_run(spec, tmp_path / "run", on_event=events.append)

    assert [sample.captions[0] for sample in Manifest(prepared.folder.manifest(1))] == ["caf\xe9 fox", "a blue owl"]
    first, second, third = (event.warning.reason for event in events if event.HasField("warning"))
    assert first == f"{data / '000.png'} is skipped: the file is not an image in a known format."
    assert second.startswith(f"{data / '001.png'} is skipped: the image cannot be decoded")
    assert third == f"{data / '002.png'} is skipped: the image has no .txt or .caption file beside it."
    assert {path: path.read_bytes() for path in data.glob("*.*")} == before


def test_only_the_samples_that_the_plan_reaches_are_encoded(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)] * 30)

    train(make_spec(f"datasets[0].path={data}", "steps=3"), tmp_path)

    assert len(entries(tmp_path / "cache", "latents")) == 6


def test_an_entrys_bits_do_not_depend_on_its_neighbours(make_spec, tmp_path):
    alone = write_images(tmp_path / "alone", [(32, 32)])
    prepare_run(make_spec(), tmp_path / "all")
    prepare_run(make_spec(f"datasets[0].path={alone}"), tmp_path / "one")

    for kind in ("latents", "texts"):
        few, many = (set(entries(tmp_path / run / "cache", kind).values()) for run in ("one", "all"))
        assert few < many


@pytest.mark.parametrize(
    ("override", "new_latents", "new_texts"),
    [
        ("seed=1", False, False),
        ("datasets[0].resolution=48", True, False),
        ("datasets[0].flip=true", True, False),
        ("datasets[0].crop=random", True, False),
        ("datasets[0].trigger=sks", False, True),
        ("model.max_text_tokens=5", False, True),
        ("precision=bf16", False, True),
    ],
)
def test_the_cache_is_reused_exactly_when_the_result_would_be_the_same(
    override, new_latents, new_texts, make_spec, tmp_path
):
    prepare_run(make_spec(), tmp_path / "first", cache=tmp_path)
    latents, texts = entries(tmp_path, "latents"), entries(tmp_path, "texts")

    prepare_run(make_spec(override), tmp_path / "second", cache=tmp_path)

    assert (entries(tmp_path, "latents") != latents, entries(tmp_path, "texts") != texts) == (new_latents, new_texts)


def test_other_encoder_weights_at_the_same_path_miss_the_cache_and_stop_a_resume(models, make_spec, tmp_path):
    model = shutil.copytree(models["sd3"], tmp_path / "model")
    spec = make_spec(f"model.path={model}")
    prepare_run(spec, tmp_path / "first", cache=tmp_path)
    latents = len(entries(tmp_path, "latents"))
    shutil.copytree(models["flux"] / "vae", model / "vae", dirs_exist_ok=True)

    prepare_run(spec, tmp_path / "second", cache=tmp_path)

    assert len(entries(tmp_path, "latents")) == 2 * latents
    with pytest.raises(
        ProblemError, match=r"changed since the run began: vae/config\.json, vae/diffusion_pytorch_model"
    ):
        prepare_run(spec, tmp_path / "first", cache=tmp_path)


def test_a_source_that_changed_after_the_scan_is_not_encoded_in_its_place(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)])
    spec = make_spec(f"datasets[0].path={data}")
    prepare_run(spec, tmp_path / "run")
    write_images(data, [(32, 32)], seed=9)
    prepare_run(spec, tmp_path / "run", keep_data=True)
    shutil.rmtree(tmp_path / "run" / "cache")

    with pytest.raises(ProblemError, match=r"000\.png must be encoded, but has changed"):
        prepare_run(spec, tmp_path / "run", keep_data=True)


def test_four_datasets_of_81_images_in_six_passes_make_an_epoch_of_1944(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)] * 81)
    datasets = ", ".join(f"{{path: {data}, resolution: {side}, repeats: 6}}" for side in (16, 24, 32, 40))

    prepared = prepare_run(make_spec(f"datasets=[{datasets}]"), tmp_path / "run")

    assert first_revision(prepared).samples == 1944


@pytest.mark.parametrize(("gain", "is_usable"), [(1e6, True), (float("inf"), False)])
def test_a_vae_that_overflows_fp16_runs_in_fp32_and_no_latent_that_is_not_finite_is_cached(
    gain, is_usable, models, make_spec, tmp_path
):
    path = shutil.copytree(models["sdxl"], tmp_path / "model") / "vae" / "diffusion_pytorch_model.safetensors"
    weights = load_file(models["sdxl"] / "vae" / path.name)
    weights["encoder.conv_in.weight"] = weights["encoder.conv_in.weight"] * gain
    save_file(weights, path)

    with nullcontext() if is_usable else pytest.raises(ProblemError, match="png encodes to values that are not finite"):
        prepare_run(make_spec(f"model.path={tmp_path / 'model'}", "precision=fp16", family="sdxl"), tmp_path)

    assert len(entries(tmp_path / "cache", "latents")) == (7 if is_usable else 0)


@pytest.mark.full_unless(family=["sd3"])
def test_a_thousand_images_of_mixed_sizes_make_250_steps_of_four_that_use_them_all(family, make_spec, tmp_path):
    sizes = np.random.default_rng(0).integers(20, 130, (1000, 2)).tolist()
    data = write_images(tmp_path / "data", map(tuple, sizes))
    side = 128 if family == "qwen-image-2.1" else 64  # Its sides are multiples of 32, which leaves 3 buckets at 64.

    prepared = prepare_run(
        make_spec(f"datasets=[{{path: {data}, resolution: {side}}}]", "batch_size=4", family=family), tmp_path
    )

    plan, canvas = prepared.first_plan(), prepared.model.layout.canvas
    samples = [view.sample for step in range(250) for view in plan.batch(step)]
    assert sorted(sample.target.location.path for sample in samples) == sorted(map(str, data.glob("*.png")))
    assert 3 < first_revision(prepared).buckets <= 36
    assert {side % canvas.multiple for sample in samples for side in sample.bucket} == {0}


@pytest.mark.parametrize("shaping", ["sizing: area", "sizing: shorter-edge, crop: random, flip: yes"])
@pytest.mark.full_unless(family=["flux", "sd", "pixart-sigma"])
def test_sizes_whose_latents_would_be_odd_train_in_every_family(shaping, family, make_spec, tmp_path):
    data, events = write_images(tmp_path / "data", [(41, 32), (82, 64), (33, 95), (127, 31), (7, 9), (50, 51)]), []

    spec = make_spec(f"datasets=[{{path: {data}, resolution: 34, {shaping}}}]", "steps=6", family=family)
    train(spec, tmp_path, on_event=events.append)

    losses = [event.step_done.loss for event in events if event.HasField("step_done")]
    assert len(losses) == 6
    assert np.isfinite(losses).all()


def test_kohya_folders_and_the_datasets_repeats_multiply(make_spec, tmp_path):
    write_images(tmp_path / "data" / "3_fox", [(32, 32)] * 2)
    write_images(tmp_path / "data" / "2024_trip", [(32, 32)], seed=1)

    prepared = prepare_run(make_spec(f"datasets[0].path={tmp_path / 'data'}", "datasets[0].repeats=2"), tmp_path)

    plan = prepared.first_plan()
    shown = Counter(view.sample.target.location.path.split("/")[-2] for step in range(7) for view in plan.batch(step))
    assert (first_revision(prepared).samples, shown) == (14, {"3_fox": 12, "2024_trip": 2})


@pytest.mark.parametrize(("split", "held"), [(0.25, 5), (3, 3), (0.001, 1)])
def test_held_out_images_and_their_copies_are_never_trained_on_whatever_the_seed(split, held, make_spec, tmp_path):
    data, given = write_images(tmp_path / "data", [(32, 32)] * 21), write_images(tmp_path / "given", [(32, 32)])
    copies = shutil.copytree(data, tmp_path / "copies")
    settings = (f"datasets=[{data}, {copies}]", f"validation.split={split}", f"validation.datasets=[{given}]")

    first, second = (prepare_run(make_spec(*settings, f"seed={seed}"), tmp_path / str(seed)) for seed in (1, 2))

    held_out = {view.sample.target.sha256 for view in first.held_out()}
    trained = [sample.target.sha256 for sample in Manifest(first.folder.manifest(1))]
    assert (len(held_out), len(trained), first_revision(first).held_out) == (held + 1, 2 * (20 - held), 2 * held + 2)
    assert held_out.isdisjoint(trained)
    assert first.held_out() == second.held_out()


@pytest.mark.parametrize(
    ("override", "message"),
    [("validation.split=7", "holds out 7 of 7 images"), ("validation.datasets=[{}]", "is held out for validation")],
)
def test_holding_out_every_image_is_refused(override, message, images, make_spec, tmp_path):
    with pytest.raises(ProblemError, match=message):
        prepare_run(make_spec(override.format(images)), tmp_path)


def test_an_epoch_too_long_for_memory_is_refused(make_spec, tmp_path):
    write_images(tmp_path / "data" / "999_fox")

    with pytest.raises(ProblemError, match="An epoch would have 69,930,000 samples"):
        prepare_run(make_spec(f"datasets[0].path={tmp_path / 'data'}", "datasets[0].repeats=10000"), tmp_path)


def test_each_distinct_caption_is_stored_once_in_the_training_dtype(make_spec, tmp_path):
    prepared = prepare_run(make_spec("precision=bf16", "steps=20"), tmp_path)

    assert len(entries(tmp_path / "cache", "texts")) == len({*CAPTIONS, ""})
    assert {tensor.dtype for tensor in read_entry(prepared.cache.text(CAPTIONS[0])).values()} == {torch.bfloat16}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_trigger_placeholder_needs_a_trigger(encoding, make_spec, tmp_path):
    data = write_images(tmp_path / "data")
    (data / "003.txt").write_text("a [trigger] fox", encoding)

    with pytest.raises(ProblemError) as raised:
        prepare_run(make_spec(f"datasets[0].path={data}"), tmp_path / "run")

    (problem,) = raised.value.problems
    assert prepare_run(make_spec(f"datasets[0].path={data}", *problem.overrides), tmp_path / "run")


def test_a_split_of_a_single_image_is_fixed_with_its_gates(make_spec, tmp_path):
    settings = (f"datasets[0].path={write_images(tmp_path / 'data', [(32, 32)])}", "validation.split=1")

    with pytest.raises(ProblemError) as raised:
        prepare_run(make_spec(*settings, "gates.min_improvement=0"), tmp_path / "run")

    assert prepare_run(
        make_spec(*settings, "gates.min_improvement=0", *raised.value.problems[0].overrides), tmp_path / "run"
    )
