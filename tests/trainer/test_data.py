"""From files to the cache."""

import io
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.data import picture, write_images
from tunerd_trainer.data.buckets import Canvas, Size, buckets_for, nearest_bucket, size_for
from tunerd_trainer.data.images import decode, pixels_for
from tunerd_trainer.data.manifest import read_manifest
from tunerd_trainer.library import prepare, train
from tunerd_trainer.problems import ProblemError

FULL_SIZE = Canvas(multiple=16, native_side=1024)


def entries(cache, kind):
    return {path: path.read_bytes() for path in (cache / kind).glob("*/*")}


def encoded(image, **options):
    image.save(data := io.BytesIO(), **{"format": "PNG"} | options)
    return data.getvalue()


@given(st.sampled_from([8, 16, 32, 64]), st.integers(256, 2048))
def test_buckets_are_few_aligned_and_of_about_the_asked_area(multiple, side):
    buckets = buckets_for(str(side), Canvas(multiple, 1024))

    assert len(set(buckets)) == len(buckets) <= 25
    assert all(length % multiple == 0 for bucket in buckets for length in bucket)
    assert all(0.7 < bucket.width * bucket.height / side**2 < 1.4 for bucket in buckets)


def test_buckets_at_1024_are_the_usual_ones_and_respect_the_models_largest_side():
    buckets = buckets_for("1024", FULL_SIZE)

    assert nearest_bucket(Size(1920, 1080), buckets) == (1344, 768)
    assert nearest_bucket(Size(3024, 4032), buckets) == (896, 1152)
    assert max(map(max, buckets_for("1024", Canvas(16, 1024, max_side=1536)))) <= 1536


@pytest.mark.parametrize(
    ("text", "size"), [("1.0", (1024, 1024)), (".25", (512, 512)), ("768", (768, 768)), ("1216 X 832", (1216, 832))]
)
def test_a_resolution_is_a_side_megapixels_or_a_size(text, size):
    assert size_for(text, FULL_SIZE) == size


@pytest.mark.parametrize("text", ["", "0", "-5", "big", "nan", "1000x1000", "0x0", "99999", "1,024"])
def test_other_resolutions_are_refused(text):
    with pytest.raises(ValueError, match=r"is not a side|multiples of 16|largest side"):
        size_for(text, FULL_SIZE)


@given(st.integers(1, 300), st.integers(1, 300))
def test_any_image_fills_its_bucket(width, height):
    bucket = nearest_bucket(Size(width, height), buckets_for("64", Canvas(8, 64)))

    pixels = pixels_for(Image.new("RGB", (width, height), "white"), bucket)

    assert pixels.shape == (3, bucket.height, bucket.width)
    assert (pixels == 1).all()


def test_the_crop_keeps_the_centre():
    image = Image.new("RGB", (300, 100), "black")
    image.paste("white", (90, 0, 210, 100))

    assert (pixels_for(image, Size(50, 50)) == 1).all()


def test_decoding_turns_composites_and_scales():
    upright, exif = picture((8, 12), 0), Image.Exif()
    exif[0x0112] = 6
    sideways = upright.transpose(Image.Transpose.ROTATE_90)

    assert np.array_equal(decode(encoded(sideways, exif=exif)), upright)
    assert decode(encoded(Image.new("RGBA", (2, 2), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode(encoded(Image.new("I;16", (2, 2), 100 * 257))).getpixel((0, 0)) == (100, 100, 100)


def test_every_image_is_in_the_manifest_or_named(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)] * 5)
    (data / "000.png").write_bytes(b"<html>")
    (data / "001.png").write_bytes((data / "001.png").read_bytes()[:200])
    (data / "002.txt").unlink()
    (data / "003.txt").write_bytes("caf\xe9\r\nfox".encode("cp1252"))
    (data / "._004.png").write_bytes(b"litter")
    (data / "loop").symlink_to(data)
    before, events = {path: path.read_bytes() for path in data.glob("*.*")}, []

    context = prepare(make_spec(f"datasets[0].path={data}"), tmp_path / "run", on_event=events.append)

    assert [sample.caption for sample in read_manifest(context.folder.manifest(1))] == ["caf\xe9 fox", "a blue owl"]
    first, second, third = (event.warning.reason for event in events if event.HasField("warning"))
    assert first == f"{data / '000.png'} is skipped: it is not an image in a known format."
    assert second.startswith(f"{data / '001.png'} is skipped: it cannot be decoded")
    assert third == f"{data / '002.png'} is skipped: it has no .txt or .caption file beside it."
    assert {path: path.read_bytes() for path in data.glob("*.*")} == before


def test_only_the_samples_that_the_plan_reaches_are_encoded(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)] * 30)

    train(make_spec(f"datasets[0].path={data}", "steps=3"), tmp_path)

    assert len(entries(tmp_path / "cache", "latents")) == 6


def test_an_entrys_bits_do_not_depend_on_its_neighbours(make_spec, tmp_path):
    alone = write_images(tmp_path / "alone", [(32, 32)])
    prepare(make_spec(), tmp_path / "all")
    prepare(make_spec(f"datasets[0].path={alone}"), tmp_path / "one")

    for kind in ("latents", "texts"):
        few, many = (set(entries(tmp_path / run / "cache", kind).values()) for run in ("one", "all"))
        assert few < many


@pytest.mark.parametrize(
    ("override", "new_latents", "new_texts"),
    [
        ("seed=1", False, False),
        ("datasets[0].resolution=48", True, False),
        ("model.max_text_tokens=5", False, True),
        ("precision=bf16", False, True),
    ],
)
def test_the_cache_is_reused_exactly_when_the_result_would_be_the_same(
    override, new_latents, new_texts, make_spec, tmp_path
):
    prepare(make_spec(), tmp_path / "first", cache=tmp_path)
    latents, texts = entries(tmp_path, "latents"), entries(tmp_path, "texts")

    prepare(make_spec(override), tmp_path / "second", cache=tmp_path)

    assert (entries(tmp_path, "latents") != latents, entries(tmp_path, "texts") != texts) == (new_latents, new_texts)


def test_other_encoder_weights_at_the_same_path_miss_the_cache_and_stop_a_resume(models, make_spec, tmp_path):
    model = shutil.copytree(models["sd3"], tmp_path / "model")
    spec = make_spec(f"model.path={model}")
    prepare(spec, tmp_path / "first", cache=tmp_path)
    latents = len(entries(tmp_path, "latents"))
    shutil.copytree(models["flux"] / "vae", model / "vae", dirs_exist_ok=True)

    prepare(spec, tmp_path / "second", cache=tmp_path)

    assert len(entries(tmp_path, "latents")) == 2 * latents
    with pytest.raises(
        ProblemError, match=r"changed since the run began: vae/config\.json, vae/diffusion_pytorch_model"
    ):
        prepare(spec, tmp_path / "first", cache=tmp_path)


def test_a_source_that_changed_after_the_scan_is_not_encoded_in_its_place(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)])
    spec = make_spec(f"datasets[0].path={data}")
    prepare(spec, tmp_path / "run")
    write_images(data, [(32, 32)], seed=9)
    prepare(spec, tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "cache")

    with pytest.raises(ProblemError, match=r"000\.png must be encoded, but has changed"):
        prepare(spec, tmp_path / "run")


def test_four_datasets_of_81_images_in_six_passes_make_an_epoch_of_1944(make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)] * 81)
    datasets = ", ".join(f"{{path: {data}, resolution: {side}, repeats: 6}}" for side in (16, 24, 32, 40))

    context = prepare(make_spec(f"datasets=[{datasets}]"), tmp_path / "run")

    assert context.recipe.journal.changes[0].revision.samples == 1944


@pytest.mark.parametrize(("gain", "is_usable"), [(1e6, True), (float("inf"), False)])
def test_a_vae_that_overflows_fp16_runs_in_fp32_and_no_latent_that_is_not_finite_is_cached(
    gain, is_usable, models, make_spec, tmp_path
):
    path = shutil.copytree(models["sdxl"], tmp_path / "model") / "vae" / "diffusion_pytorch_model.safetensors"
    weights = load_file(models["sdxl"] / "vae" / path.name)
    weights["encoder.conv_in.weight"] = weights["encoder.conv_in.weight"] * gain
    save_file(weights, path)

    with nullcontext() if is_usable else pytest.raises(ProblemError, match="png encodes to values that are not finite"):
        prepare(make_spec(f"model.path={tmp_path / 'model'}", "precision=fp16", family="sdxl"), tmp_path)

    assert len(entries(tmp_path / "cache", "latents")) == (7 if is_usable else 0)
