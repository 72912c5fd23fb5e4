"""An ordinary image file gives the pixels of a clean one."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from tests.support.data import picture, write_images
from tests.support.problems import problem_of
from tests.support.steps import prepare_run
from tunerd_trainer.core.buckets import Canvas, Size, buckets_for, nearest_bucket
from tunerd_trainer.data.images import decode, framed, pixels_of
from tunerd_trainer.data.samples import Asset, Sample, View
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.data.sources.heic import require_decoder

CLEAN = picture((64, 96), 0)
GREY = CLEAN.convert("L")
TURNS = Image.Transpose
# What a camera stores for each EXIF orientation.
STORED = {
    2: TURNS.FLIP_LEFT_RIGHT,
    3: TURNS.ROTATE_180,
    4: TURNS.FLIP_TOP_BOTTOM,
    5: TURNS.TRANSPOSE,
    6: TURNS.ROTATE_90,
    7: TURNS.TRANSVERSE,
    8: TURNS.ROTATE_270,
}


def encoded(image, format="PNG", **options):
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def distance(image, other):
    assert image.size == other.size
    return np.abs(np.asarray(image, dtype=float) - np.asarray(other.convert("RGB"))).mean()


def shown(image, bucket, **view):
    return framed(image, *View(Sample((Asset(Location(""), ""),), (), Size(*image.size), bucket), "", **view).crops())


def linear_profile():
    """sRGB's primaries with a gamma of 1, so that the right answer is a formula."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    curve = profile.index(b"para")
    profile[curve + 8 : curve + 16] = struct.pack(">HHI", 0, 0, 1 << 16)
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "lRGB".encode("utf-16-be"))


@pytest.mark.parametrize(
    ("format", "options", "tolerance"),
    [
        ("BMP", {}, 0),
        ("TIFF", {"compression": "tiff_lzw"}, 0),
        ("WEBP", {"lossless": True}, 0),
        ("JPEG", {"quality": 98, "subsampling": 0, "progressive": True}, 2),
        ("AVIF", {"quality": 100, "subsampling": "4:4:4"}, 2),
        ("HEIF", {"quality": -1, "chroma": 444}, 2),
        ("GIF", {"save_all": True, "append_images": [GREY]}, 8),
        ("PNG", {"icc_profile": b"damaged"}, 0),
        ("PNG", {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}, 0),
    ],
)
def test_every_format_gives_the_picture(format, options, tolerance):
    assert distance(decode("fox", encoded(CLEAN, format, **options)), CLEAN) <= tolerance


def test_without_its_extra_a_heic_image_is_refused_whatever_its_name(make_spec, tmp_path, monkeypatch):
    (write_images(tmp_path / "photos") / "003.png").write_bytes(encoded(CLEAN, "HEIF"))
    spec = make_spec(f"datasets[0].path={tmp_path / 'photos'}")

    with monkeypatch.context() as without:
        without.setattr("tunerd_trainer.data.sources.heic.find_spec", lambda name: None)
        problem = problem_of(prepare_run, spec, tmp_path / "run")
        require_decoder("fox.avif", encoded(CLEAN, "AVIF"))

    assert ("003.png is a HEIC image" in problem.reason, "tunerd[server,heic]" in problem.fix) == (True, True)
    assert prepare_run(spec, tmp_path / "run").recipe.journal.changes[0].revision.images == 7


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_is_turned_upright_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation

    data = encoded(
        CLEAN.transpose(STORED[orientation]), format, exif=exif.tobytes(), **{"quality": 95} if format != "TIFF" else {}
    )

    assert distance(decode("fox", data), CLEAN) < 6


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (GREY, "PNG", GREY),
        (GREY.convert("LA"), "PNG", GREY),
        (GREY.convert("1"), "PNG", GREY.convert("1")),
        (CLEAN.quantize(), "PNG", CLEAN.quantize()),
        (CLEAN.convert("RGBA"), "PNG", CLEAN),
        (CLEAN.convert("CMYK"), "TIFF", CLEAN),
        (Image.fromarray(np.asarray(GREY, dtype=np.uint16) * 257), "PNG", GREY),
        (Image.fromarray(np.asarray(GREY, dtype=np.uint16) * 257), "TIFF", GREY),
        (Image.fromarray(np.asarray(GREY, dtype=np.float32) / 255), "TIFF", GREY),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_every_mode_gives_the_picture(image, format, expected):
    assert distance(decode("fox", encoded(image, format)), expected) == 0


def test_a_cmyk_jpeg_is_not_inverted():
    assert distance(decode("fox", encoded(CLEAN.convert("CMYK"), "JPEG", quality=98)), CLEAN) < 2


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_colour_profile_is_converted_to_srgb(mode):
    linear = np.asarray(CLEAN) / 255
    expected = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055) * 255

    converted = decode("fox", encoded(CLEAN.convert(mode), icc_profile=linear_profile()))

    assert np.abs(np.asarray(converted) - expected).mean() < 1


@pytest.mark.parametrize(
    ("image", "options", "background", "expected"),
    [
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), {}, "white", (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (200, 0, 0, 51)), {}, "#0000ff", (40, 0, 204)),
        (Image.new("LA", (2, 2), (9, 0)), {}, "black", (0, 0, 0)),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, "white", (255, 255, 255)),
        (Image.new("L", (2, 2), 7), {"transparency": 7}, "white", (255, 255, 255)),
        (Image.new("RGB", (2, 2), (1, 2, 3)), {"transparency": (1, 2, 3)}, "gray", (128, 128, 128)),
    ],
)
def test_transparency_shows_the_background(image, options, background, expected):
    assert decode("fox", encoded(image, **options), background).getpixel((0, 0)) == expected


def claiming(width, height):
    data = bytearray(encoded(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"<html>404</html>", "not an image"),
        (encoded(CLEAN, "EPS"), "not an image"),
        (encoded(CLEAN, "JPEG")[:-400], "cannot be decoded"),
        (claiming(16_385, 16_384), "more than 268,435,456 pixels"),
        (claiming(10**6, 10**6), "more than 268,435,456 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_whole_image_has_a_reason(data, reason):
    with pytest.raises(ValueError, match=reason):
        decode("fox", data)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 4))
def test_any_crop_of_any_image_fills_its_bucket(width, height, crop):
    bucket = nearest_bucket(Size(width, height), buckets_for("64", Canvas(8, 64)))

    pixels = pixels_of(shown(Image.new("RGB", (width, height), "white"), bucket, place=crop))

    assert pixels.shape == (3, bucket.height, bucket.width)
    assert (pixels == 1).all()


@pytest.mark.parametrize(("view", "top"), [({}, 16), ({"place": 0}, 0), ({"place": 4}, 32), ({"flipped": True}, 16)])
def test_a_crop_is_the_centre_unless_it_is_moved_or_mirrored(view, top):
    expected = np.asarray(CLEAN)[top : top + 64, :: -1 if view.get("flipped") else 1]

    assert np.array_equal(shown(CLEAN, Size(64, 64), **view), expected)


def test_a_mistyped_exif_tag_does_not_cost_the_image_or_its_orientation():
    orientation, resolution_as_text = struct.pack(">HHIHH", 274, 3, 1, 6, 0), struct.pack(">HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + orientation + resolution_as_text + bytes(4)

    assert distance(decode("fox", encoded(CLEAN.transpose(STORED[6]), "PNG", exif=exif)), CLEAN) == 0
