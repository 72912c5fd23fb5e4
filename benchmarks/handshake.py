"""Times the handshake through a real daemon: a refusal by rule, and dry runs of full-size models.

python -m benchmarks.handshake
"""

import statistics
import tempfile
import time
from pathlib import Path

from tests.support import models
from tests.support.data import write_images
from tests.support.full_sizes import full_size_configs
from tunerd import Client, RefusedError, load_spec
from tunerd.client.private_daemon import private_daemon
from tunerd_trainer.handshake.memory_plan import step_peak


def timed(client, spec, device):
    started = time.perf_counter()
    checked = client.check(spec, assume_device=device)
    return time.perf_counter() - started, checked


def seconds_to_refuse(client, spec):
    started = time.perf_counter()
    try:
        client.check(spec)
    except RefusedError:
        return time.perf_counter() - started
    raise AssertionError("it was accepted")


def main():
    with (
        tempfile.TemporaryDirectory() as work,
        private_daemon(Path(work, "state")) as address,
        Client(address) as client,
    ):
        images = write_images(Path(work, "images"))
        client.capabilities()
        for family in models.FAMILIES:
            model = full_size_configs(family, models.build(family, Path(work, family)), Path(work, f"{family}-full"))
            values = {
                "model": model,
                "datasets": [{"path": images}],
                "steps": 1000,
                "batch_size": 4,
                "validation": {"prompts": "a fox"},
            }
            for device in ("a100-80g", "rtx4090"):
                spec = load_spec(
                    values, ["model.quantization=int8-quanto"] if (family, device) == ("flux", "rtx4090") else []
                )
                (first, checked), (again, _) = timed(client, spec, device), timed(client, spec, device)
                peak, chosen = step_peak(checked.estimate) / 2**30, checked.spec
                plan = (
                    f"{chosen.model.quantization}, microbatch {chosen.microbatch_size}, {chosen.gradient_checkpointing}"
                )
                print(
                    f"{family} on {device}: {plan}: {peak:.1f} GiB; {first:.1f} s, then {again * 1000:.0f} ms",
                    flush=True,
                )
        doomed = load_spec(values, ["method=full", "model.quantization=int8-quanto"])
        times = [seconds_to_refuse(client, doomed) * 1000 for _ in range(50)]
        print(f"a refusal by rule: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms")


if __name__ == "__main__":
    main()
