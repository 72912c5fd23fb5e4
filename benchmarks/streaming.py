"""Trains an epoch of 70,000 and of 700,000 samples from S3, with a cache a quarter of their size; and starts epochs of
50 million.

python -m benchmarks.streaming [PART ...]

The parts are `whole`, `70000`, `700000` and `long`. The images are Fashion-MNIST's (Xiao, Rasul and Vollgraf, Zalando),
from Debian's dataset-fashion-mnist. Past 70,000, they are shifted copies, so that no two are alike.
"""

import io
import json
import sys
import tarfile
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.datasets import CLASSES, FASHION_MNIST, read_fashion_mnist, write_dataset
from tests.support import models
from tests.support.daemon import Daemon, events_of
from tests.support.s3 import S3Server
from tests.support.shards import size_of, tar_of
from tunerd import load_spec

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
    peaks, over = Counter(), threading.Event()

    def watch_memory():
        while not over.wait(0.5):
            with suppress(psutil.Error):
                used = {each: each.memory_full_info() for each in (daemon.process, *daemon.process.children(True))}
                peaks["all"] = max(peaks["all"], sum(each.pss for each in used.values()))
                for process, memory in used.items():
                    peaks[process.name()] = max(peaks[process.name()], memory.rss)

    def watch_cache():
        took = 0
        while not over.wait(max(1, 20 * took)):  # Otherwise it would take a core from the run.
            started = time.perf_counter()
            peaks["cache"] = max(peaks["cache"], size_of(daemon.state / "cache"))
            took = time.perf_counter() - started

    threads = [threading.Thread(target=each) for each in (watch_memory, watch_cache)]
    list(map(threading.Thread.start, threads))
    try:
        yield peaks
    finally:
        over.set()
        list(map(threading.Thread.join, threads))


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
    print(
        f"{count:,} samples, {'streamed' if streams else 'whole'}: first step after {seconds_of(steps[0]) - started:.1f} s"
    )
    if not streams:
        encoding = [seconds_of(each) for each in progress if each.progress.phase == "encode images"]
        print(f"  encoding alone {encoding[-1] - encoding[0]:.0f} s", flush=True)
        return
    windows = sum(each.progress.phase == "encode images" and not each.progress.done for each in progress)
    waited = sum(each.step_done.data_wait_seconds for each in steps)
    print(
        f"  the epoch {seconds_of(steps[-1]) - started:.0f} s, in {windows} windows; {waited:.0f} s of it waiting for data"
    )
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


def main(*parts):
    with tempfile.TemporaryDirectory() as folder:
        model = models.build("sd3", Path(folder, "sd3"))
        for part in parts or ("whole", "70000", "700000", "long"):
            (work := Path(folder, part)).mkdir()
            if part == "long":
                long_epochs(work, model)
            else:
                from_s3(work, model, 70_000 if part == "whole" else int(part), streams=part != "whole")


if __name__ == "__main__":
    main(*sys.argv[1:])
