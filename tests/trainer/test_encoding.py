"""Images are encoded in batches and in shares, and no entry's bits depend on either."""

import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

from tests.support.data import write_images
from tests.support.pretend_device import DEVICE, PretendDevice
from tests.support.steps import prepare_run
from tunerd_proto.internal import Encode
from tunerd_proto.v1 import Progress
from tunerd_trainer.core.buckets import CENTRE, Size
from tunerd_trainer.core.files import key_of
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data import cache_filler
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.image_batches import Row, batch_size_for, batches_of
from tunerd_trainer.data.image_encoding import latent_entries
from tunerd_trainer.data.samples import Asset, Crop, plain_view
from tunerd_trainer.data.shares import CAPTIONS, IMAGES, LOADING, TotalProgress
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.stages import encode

COUNT, SMALL, LARGE = 24, Size(32, 32), Size(512, 512)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("squares"), [SMALL] * COUNT)


@pytest.fixture
def prepare(make_spec, squares, tmp_path):
    settings = (f"datasets=[{{path: {squares}, resolution: 32}}]", f"steps={COUNT // 2}")
    return lambda family="sd3": prepare_run(make_spec(*settings, family=family), tmp_path)


@pytest.fixture
def three_threads():
    """Their chunks end in the middle of a vector, so that some rows of a batch round differently from the others."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def entries_of(prepared):
    return {path: path.read_bytes() for path in prepared.cache.folder.glob("[lt]*/??/*")}


def latents_of(prepared):
    """The entry of each image file."""
    crops = (plain_view(sample).crops()[0] for sample in prepared.samples())
    return {crop.asset.location.path: prepared.cache.image(crop) for crop in crops}


def rows_of(sizes):
    for index, size in enumerate(sizes):
        crop = Crop(Asset(Location(f"{index}.png"), ""), "white", size, size, CENTRE, flipped=False)
        yield Row(Path(key_of(index)), crop, Image.new("RGB", size, (index % 256,) * 3))


@pytest.mark.parametrize("family", ["sd3", "flux2-klein", "qwen-image", "qwen-image-2.1", "ddpm"])
@pytest.mark.full_unless(family=["sd3", "qwen-image"])
def test_an_entry_has_the_same_bits_among_others_in_a_share_and_alone(family, prepare, request):
    prepared = prepare(family)
    request.getfixturevalue("three_threads")
    shutil.rmtree(prepared.cache.folder)
    encode(prepared.job, Encode(from_step=0), Reporter())
    together = entries_of(prepared)

    shutil.rmtree(prepared.cache.folder)
    counts = []
    for share in (2, 0, 1):
        encode(prepared.job, Encode(from_step=0, share=share, shares=3), Reporter())
        counts.append(len(entries_of(prepared)))
    assert 0 < counts[0] < counts[1] < counts[2]
    assert entries_of(prepared) == together

    for entry in list(latents_of(prepared).values())[:3]:
        entry.unlink()
        encode(prepared.job, Encode(from_step=0), Reporter())
    assert entries_of(prepared) == together


def test_each_entry_is_what_the_stock_vae_gives_for_its_image(prepare, models):
    vae, latents = diffusers.AutoencoderKL.from_pretrained(models["sd3"] / "vae"), latents_of(prepare())
    shift, scale = vae.config.shift_factor, vae.config.scaling_factor

    assert len(latents) == COUNT
    for file, entry in latents.items():
        with torch.no_grad(), Image.open(file) as image:
            posterior = vae.encode(VaeImageProcessor().preprocess(image)).latent_dist
        expected = {"mean": (posterior.mean[0] - shift) * scale, "std": posterior.std[0] * scale}
        torch.testing.assert_close(read_entry(entry), expected, rtol=1e-4, atol=1e-4)


def test_the_room_that_is_required_is_that_of_a_padded_batch(prepare, monkeypatch):
    prepared = prepare()
    next(iter(latents_of(prepared).values())).unlink()
    job = prepared.changed(reserved_bytes=1).job
    needed = 16 * 32 * 32 * cache_filler.VAE_BYTES_PER_PIXEL + cache_filler.SPARE_BYTES

    monkeypatch.setattr(cache_filler, "free_memory", lambda *_: needed - 1)
    with pytest.raises(ProblemError, match="Encoding needs"):
        encode(job, Encode(from_step=0), Reporter())
    monkeypatch.setattr(cache_filler, "free_memory", lambda *_: needed)
    encode(job, Encode(from_step=0), Reporter())


def test_a_large_image_is_encoded_alone():
    assert [batch_size_for(Size(side, side)) for side in (32, 128, 256, 384, 1024)] == [16, 8, 2, 1, 1]
    assert [batch.pixels().shape for batch in batches_of(rows_of([LARGE] * 2))] == [(1, 3, 512, 512)] * 2


def test_an_image_keeps_its_row_however_few_may_wait():
    rows = list(rows_of([SMALL, Size(16, 64), SMALL] * 1000))

    def places(batches):
        return sorted((row.entry, batch.size, index) for batch in batches for index, row in batch.rows.items())

    patient, source, stored = list(batches_of(rows)), iter(rows), []
    for batch in batches_of(source, max_waiting_pixels=20 * 32 * 32):
        assert len(rows) - source.__length_hint__() - sum(len(each.rows) for each in stored) <= 21
        stored.append(batch)

    assert places(patient) == places(stored)
    assert [(entry, size) for entry, size, _ in places(patient)] == sorted((row.entry, row.crop.bucket) for row in rows)
    assert 16 * len(patient) < 1.25 * len(rows)


def test_an_image_that_is_not_finite_is_named_and_padding_is_not():
    def entries(overflows_at):
        def divide(pixels):
            return pixels, 1 / (pixels - overflows_at)

        placement = Placement(torch.device("cpu"), torch.float32, torch.float32)
        return [entry for batch in latent_entries(rows_of([SMALL] * 9), divide, placement) for entry in batch]

    assert len(entries(overflows_at=0)) == 9
    with pytest.raises(ProblemError, match=r"\b5\.png encodes to values that are not finite"):
        entries(overflows_at=torch.tensor(5.0) / 127.5 - 1)


def test_the_device_is_given_a_batch_before_the_last_one_is_stored():
    placement, begun = Placement(DEVICE, torch.float32, torch.float32), []

    def note(pixels):
        begun.append(len(pixels))
        return pixels, pixels

    with PretendDevice() as device:
        begun_when_stored = [len(begun) for _ in latent_entries(rows_of([SMALL] * 64), note, placement)]

    assert begun_when_stored == [*range(2, len(begun) + 1), len(begun)]
    assert len(device.waits) == 2 * len(begun) < 32  # A copy each way.


def test_the_shares_progress_reads_like_that_of_one_process(monkeypatch):
    monkeypatch.setattr("tunerd_trainer.core.reporter.PROGRESS_INTERVAL_SECONDS", 0)
    seen = []
    total = TotalProgress(3, Reporter(lambda report: seen.append(report.event.progress)))

    total.update(0, Progress(phase=IMAGES, done=0, total=5))  # It has no caption.
    total.update(1, Progress(phase=LOADING, done=1, total=1))
    total.finish(2)  # It has nothing.
    total.update(0, Progress(phase=IMAGES, done=5, total=5))
    for phase, done, count in ((CAPTIONS, 0, 2), (CAPTIONS, 2, 2), (IMAGES, 0, 4), (IMAGES, 4, 4)):
        total.update(1, Progress(phase=phase, done=done, total=count))
    total.finish(0)

    assert [(each.phase, each.done, each.total) for each in seen] == [
        *[(LOADING, done, 1) for done in (0, 1)],
        *[(CAPTIONS, done, 2) for done in (0, 2)],
        *[(IMAGES, done, 9) for done in (0, 5, 9)],
    ]
