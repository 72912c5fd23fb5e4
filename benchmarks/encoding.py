"""Times the encoding of Fashion-MNIST at 32 pixels through a real daemon, each round with an empty cache.

python -m benchmarks.encoding [--images 7000] [--rounds 3] [--processes 1] [--source FOLDER]
"""

import argparse
import shutil
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.datasets import write_dataset
from tests.support import models
from tests.support.daemon import Daemon
from tunerd import load_spec


def seconds_to_encode(daemon, spec):
    """From the first image to the last, by the times of the run's events."""
    shutil.rmtree(daemon.state / "cache" / "latents", ignore_errors=True)
    run, times = daemon.client.start(spec), []
    for event in run.watch():
        if event.progress.phase == "encode images":
            times.append(event.time.ToNanoseconds())
            if event.progress.done == event.progress.total:
                break
    run.cancel(save=False)
    return (times[-1] - times[0]) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", default=7000, type=int)
    parser.add_argument("--rounds", default=3, type=int)
    parser.add_argument("--processes", default=1, type=int)
    parser.add_argument("--source", default="/usr/share/datasets/fashion-mnist", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(Daemon(work := Path(folder))) as daemon:
        write_dataset(arguments.source, work / "data", arguments.images)
        model = {"path": models.build("sd3", work / "sd3"), "max_text_tokens": models.TEXT_TOKENS}
        values = {"model": model, "epochs": 1, "batch_size": 100, "processes": arguments.processes}
        spec = load_spec(values | {"datasets": [{"path": work / "data", "resolution": 32}]})
        seconds = [seconds_to_encode(daemon, spec) for _ in range(arguments.rounds)]
    spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
    print(f"encoding {arguments.images:,} images: a median of {statistics.median(seconds):.1f} s ({spread})")


if __name__ == "__main__":
    main()
