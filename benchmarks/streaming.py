"""Trains an epoch of 70,000 and of 700,000 samples from S3, with a cache a quarter of their size; and starts epochs of
50 million.

python -m benchmarks.streaming [PART ...]

The parts are `whole`, `70000`, `700000`, `long` and `photos`. But for the last, the images are Fashion-MNIST's (Xiao,
Rasul and Vollgraf, Zalando), from Debian's dataset-fashion-mnist. Past 70,000, they are shifted, so that all differ.
"""

import io
import json
import sys
import tarfile
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import skimage.data
import torch
from diffusers import AutoencoderKL
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode
from transformers import T5Config, T5EncoderModel

from benchmarks.datasets import CLASSES, FASHION_MNIST, read_fashion_mnist, write_dataset
from tests.support import models
from tests.support.daemon import Daemon, events_of
from tests.support.full_sizes import full_size_configs
from tests.support.polling import polling
from tests.support.s3 import S3Server
from tests.support.scans import scan_dataset
from tests.support.shards import size_of, tar_of
from tunerd import load_spec
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.images import pixels_of
from tunerd_trainer.data.reading import read_crops
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.storage.paths import Storage

SHARD = 1000
ENTRY_BYTES = 2200  # The latents of one image.


def shards(count, per_shard=SHARD):
    images, labels = read_fashion_mnist(FASHION_MNIST)

    def members(number):
        shift, index = divmod(number, len(images))
        Image.fromarray(np.roll(images[index], shift)).save(data := io.BytesIO(), "PNG")
        return (f"{number}.png", data.getvalue()), (
            f"{number}.txt",
            f"a picture of a {CLASSES[labels[index]]}".encode(),
        )

    for start in range(0, count, per_shard):
        numbers = range(start, start + per_shard)
        yield tar_of((each for number in numbers for each in members(number)), format=tarfile.USTAR_FORMAT)


def spec_for(model, **dataset):
    values = {"model": {"path": model, "max_text_tokens": models.TEXT_TOKENS}, "epochs": 1, "batch_size": 100}
    return load_spec(values | {"datasets": [{"resolution": 32, **dataset}], "microbatch_size": 100})


@contextmanager
def peaks_of(daemon):
    """The most memory of each kind of job and of all processes together, and the cache's largest size."""
    peaks = Counter()

    def measure_memory():
        with suppress(psutil.Error):
            used = {each: each.memory_full_info() for each in (daemon.process, *daemon.process.children(True))}
            peaks["all"] = max(peaks["all"], sum(each.pss for each in used.values()))
            for process, memory in used.items():
                peaks[process.name()] = max(peaks[process.name()], memory.rss)

    def measure_cache():
        peaks["cache"] = max(peaks["cache"], size_of(daemon.state / "cache"))

    # Without the rests, measuring the cache would take a core from the run.
    with polling(measure_memory, 0.5), polling(measure_cache, 1, rest_ratio=20):
        yield peaks


def seconds_of(event):
    return event.time.ToNanoseconds() / 1e9


def from_s3(work, model, count, *, streams):
    with closing(S3Server()) as s3:
        bucket, stored = s3.bucket(), 0
        for index, data in enumerate(shards(count)):
            s3.client.put_object(Bucket=bucket, Key=f"data/{index:05}.tar", Body=data)
            stored += len(data)
        sizes = {f"{index:05}.tar": SHARD for index in range(count // SHARD)}
        s3.client.put_object(Bucket=bucket, Key="data/sizes.json", Body=json.dumps(sizes))
        limit, spec = count * ENTRY_BYTES // 4, spec_for(model, path=f"s3://{bucket}/data", stream=streams)
        with closing(Daemon(work, *[f"--cache-size={limit}"] * streams, env=s3.env)) as daemon:
            daemon.client.capabilities()
            s3.requests.clear()
            with peaks_of(daemon) as peaks:
                started, s3.bytes_served = time.time(), 0
                run = daemon.client.start(spec)
                run.wait() if streams else (run.wait(step=1), run.cancel(save=False))
            steps, progress = events_of(run, "step_done"), events_of(run, "progress")
    kind, first_step = "streamed" if streams else "whole", seconds_of(steps[0]) - started
    print(f"{count:,} samples, {kind}: first step after {first_step:.1f} s")
    if not streams:
        encoding = [seconds_of(each) for each in progress if each.progress.phase == "encode images"]
        print(f"  encoding alone {encoding[-1] - encoding[0]:.0f} s", flush=True)
        return
    windows = sum(each.progress.phase == "encode images" and not each.progress.done for each in progress)
    waited = sum(each.step_done.data_wait_seconds for each in steps)
    print(f"  the epoch {seconds_of(steps[-1]) - started:.0f} s, in {windows} windows; waiting for data {waited:.0f} s")
    print(f"  fetched {s3.bytes_served / stored:.3f} of {stored / 1e6:.0f} MB, in {len(s3.requests):,} requests")
    print(f"  cache at most {peaks.pop('cache') / 1e6:.1f} of {limit / 1e6:.1f} MB")
    print(f"  scans of shards {size_of(daemon.state / 'runs' / run.id / 'revisions') / count:.0f} bytes a sample")
    print("  peak MB:", {name.removeprefix("tunerd-"): size // 10**6 for name, size in peaks.items()}, flush=True)


def long_epochs(work, model):
    write_dataset(FASHION_MNIST, work / "folder", 5000)
    (work / "shards").mkdir()
    (first := work / "shards/00000.tar").write_bytes(next(shards(10_000, 10_000)))
    for index in range(1, 5000):
        (work / f"shards/{index:05}.tar").hardlink_to(first)
    (work / "shards/sizes.json").write_text(json.dumps({f"{index:05}.tar": 10_000 for index in range(5000)}))
    cases = {
        "5,000 images, repeated": spec_for(model, path=work / "folder", repeats=10_000),
        "5,000 shards": spec_for(model, path=work / "shards"),
    }
    with closing(Daemon(work, "--cache-size=1GB")) as daemon:
        daemon.client.capabilities()
        for name, spec in cases.items():
            started, run = time.time(), daemon.client.start(spec)
            samples = run.wait(step=1).revisions[0].samples
            run.cancel(save=False)
            times = [
                started,
                *(seconds_of(each) for each in run.watch() if each.step <= 1 and not each.HasField("state")),
            ]
            first_step = seconds_of(events_of(run, "step_done")[0])
            silence = max(later - earlier for earlier, later in pairwise(times) if later <= first_step)
            print(f"{samples:,} samples, as {name}: first step after {first_step - started:.1f} s;", end=" ")
            print(f"at most {silence:.1f} s between two events", flush=True)


def photos(work, model):
    """What one sample of FLUX.1 at 1024 pixels costs: the host's work is timed, and the GPU's is counted."""
    photo, count = Image.fromarray(skimage.data.astronaut()).resize((1100, 1000)), 400
    photo.save(jpeg := io.BytesIO(), "JPEG", quality=95)
    members = (
        (f"{number}.{ending}", data)
        for number in range(count)
        for ending, data in (("jpg", jpeg.getvalue()), ("txt", b"a"))
    )
    (work / "00000.tar").write_bytes(tar_of(members))
    started = time.process_time()
    samples = scan_dataset(DatasetSpec(path=str(work / "00000.tar"), resolution="1024"), work).samples
    scanned = time.process_time()
    for image in read_crops(Storage(work), [plain_view(sample).crops()[0] for sample in samples]):
        pixels_of(image)
    scanning, preparing = (scanned - started) / count, (time.process_time() - scanned) / count
    print(f"a JPEG of {jpeg.tell() / 1e3:.0f} kB: scanning {scanning * 1e3:.1f} ms, preparing {preparing * 1e3:.1f} ms")
    configs = full_size_configs("flux", models.build("flux", work / "flux"), work / "flux-full")
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        AutoencoderKL.from_config(AutoencoderKL.load_config(configs / "vae")).encode(torch.zeros(1, 3, 1024, 1024))
        vae = counter.get_total_flops()
        T5EncoderModel(T5Config.from_pretrained(configs / "text_encoder_2"))(torch.zeros(1, 512, dtype=torch.int64))
    print(f"TFLOP: the VAE {vae / 1e12:.1f}, T5 {(counter.get_total_flops() - vae) / 1e12:.1f}")


def main(*parts):
    with tempfile.TemporaryDirectory() as folder:
        model = models.build("sd3", Path(folder, "sd3"))
        for part in parts or ("whole", "70000", "700000", "long", "photos"):
            (work := Path(folder, part)).mkdir()
            if part in ("long", "photos"):
                (long_epochs if part == "long" else photos)(work, model)
            else:
                from_s3(work, model, 70_000 if part == "whole" else int(part), streams=part != "whole")


if __name__ == "__main__":
    main(*sys.argv[1:])
