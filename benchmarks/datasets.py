"""Times datasets of 7,000 and 70,000 real images through a real daemon, and a manifest of a million samples.

python -m benchmarks.datasets [FOLDER]

FOLDER holds Fashion-MNIST's IDX files (Xiao, Rasul and Vollgraf, Zalando), as Debian's dataset-fashion-mnist has them.
"""

import gzip
import hashlib
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from tests.support import models
from tests.support.daemon import Daemon, events_of
from tests.support.full_sizes import full_size_configs
from tests.support.polling import polling
from tunerd import load_spec
from tunerd_proto.v1.spec_pb2 import ModelSpec, RunSpec
from tunerd_trainer.core.buckets import Canvas, buckets_for
from tunerd_trainer.data.cache import write_entry
from tunerd_trainer.data.manifest import Manifest, write_manifest
from tunerd_trainer.data.plan import EpochPlan
from tunerd_trainer.data.samples import Asset, Sample
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.models.family import family_class
from tunerd_trainer.models.sources import find_model
from tunerd_trainer.storage.local import SETTLING_NANOSECONDS

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")


def read_fashion_mnist(source):
    def read(kind, header):
        files = (source / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k"))
        return np.concatenate([np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8)[header:] for file in files])

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def write_dataset(source, folder, count):
    folder.mkdir()
    images, labels = read_fashion_mnist(source)
    for index in range(count):
        Image.fromarray(images[index]).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"a picture of a {CLASSES[labels[index]]}")
    time.sleep(SETTLING_NANOSECONDS / 1e9)  # What a scan finds in newer files is not remembered.


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return f"{time.perf_counter() - started:.2f} s"


@contextmanager
def peaks_of(daemon):
    """The most memory that each kind of job held, with what it shares with the zygote."""
    peaks = Counter()

    def measure():
        for job in daemon.jobs():
            with suppress(psutil.NoSuchProcess):
                peaks[job.name()] = max(peaks[job.name()], job.memory_info().rss)

    with polling(measure, 0.2):
        yield peaks


def real_images(source, work, model, count):
    write_dataset(source, work / "data", count)
    values = {"model": {"path": model, "max_text_tokens": models.TEXT_TOKENS}, "epochs": 1, "batch_size": 100}
    spec = load_spec(values | {"datasets": [{"path": work / "data", "resolution": 32}], "microbatch_size": 100})
    with closing(Daemon(work)) as daemon:
        client = daemon.client
        client.capabilities()
        print(f"{count:,} images: first scan {timed(client.inspect, spec)}", flush=True)
        print("  unchanged rescans", *(timed(client.inspect, spec) for _ in range(3)))
        with peaks_of(daemon) as peaks:
            (run := client.start(spec)).wait()
        encoding = [each.time.ToNanoseconds() for each in events_of(run, "progress") if "images" in each.progress.phase]
        waited = np.mean([event.step_done.data_wait_seconds for event in events_of(run, "step_done")])
        print(f"  encoding {(encoding[-1] - encoding[0]) / 1e9:.0f} s; a step waits {waited * 1000:.1f} ms for data")
        print("  peak MB:", {task: peaks[f"tunerd-{task}"] // 10**6 for task in ("scan", "encode", "train")})
        print("  cache MB:", {part.kind: part.size_bytes // 10**6 for part in client.cache().parts})
        print(f"  upload {timed(client.upload, spec)}, again {timed(client.upload, spec)}", flush=True)


def million_samples(work):
    buckets = buckets_for("1024", Canvas(16, 1024))

    def sample(index):
        sha256, bucket = hashlib.sha256(b"%d" % index).hexdigest(), buckets[index % len(buckets)]
        return Sample(
            (Asset(Location(f"/data/{index}.jpg"), sha256),), (f"picture {index}, " * 10,), bucket, bucket, flip=True
        )

    write_manifest(work / "manifest", [sample(index) for index in range(10**6)])
    for step in (0, 20_833, 10**7):  # The second has samples of two epochs.
        seconds = timed(lambda step: EpochPlan(Manifest(work / "manifest"), [10**6], 48, 42, 1).batch(step), step)
        print(f"a million samples: opening the manifest and finding the batch of step {step:,}: {seconds}")


def full_size_entries(work):
    def size_of(shapes, dtype):
        write_entry(work / "entry", {name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()})
        return f"{(work / 'entry').stat().st_size / 1e6:.2f} MB"

    for name in (each for each in models.FAMILIES if each not in models.VIDEO_FAMILIES):
        folder = full_size_configs(name, models.build(name, work / name), work / f"{name}-full")
        layout = find_model(RunSpec(model=ModelSpec(path=str(folder)))).layout
        family = family_class(layout.family)(ModelSpec(max_text_tokens=layout.family.default_text_tokens), layout)
        sizes = [f"a caption in bf16 {size_of(family.text_shapes(), torch.bfloat16)}"]
        if "vae" in layout.configs:
            shape = (layout.latents.channels, *[1024 // layout.latents.factor] * 2)
            sizes.append(f"an image at 1024 {size_of({'mean': shape, 'std': shape}, torch.float32)}")
        print(f"{name}:", "; ".join(sizes))


def main(source=FASHION_MNIST):
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        full_size_entries(work)
        million_samples(work)
        for count in (7000, 70_000):
            (work / str(count)).mkdir()
            real_images(Path(source), work / str(count), work / "sd3", count)


if __name__ == "__main__":
    main(*sys.argv[1:])
