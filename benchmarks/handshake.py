"""Times the handshake through a real daemon: a refusal by rule, and dry runs of full-size models.

    python -m benchmarks.handshake [--least-memory]

With --least-memory, it prints each family's estimate under the leanest settings instead.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from tests.support import models
from tests.support.data import write_images
from tests.support.full_sizes import full_size_configs
from tunerd import Client, RefusedError, load_spec
from tunerd.client.private_daemon import private_daemon
from tunerd_trainer.handshake.memory_sizes import peak_of, step_peak

TIMED = ("sd3", "flux", "sdxl")
LEANEST = ("batch_size=1", "gradient_checkpointing=always", "model.quantization=nf4-bnb")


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


def full_size_spec(family, work, *overrides):
    model = full_size_configs(family, models.build(family, work / family), work / f"{family}-full")
    dataset = {"path": work / "images"} | ({"references": [work / "images"]} if family in models.ALWAYS_EDITING else {})
    values = {"model": model, "datasets": [dataset], "steps": 1000, "batch_size": 4, "validation": {"prompts": "a fox"}}
    return load_spec(values, overrides)


def print_times(client, work):
    for family in TIMED:
        spec = full_size_spec(family, work)
        for device in ("a100-80g", "rtx4090"):
            if (family, device) == ("flux", "rtx4090"):
                spec.model.quantization = "int8-quanto"
            (first, checked), (again, _) = timed(client, spec, device), timed(client, spec, device)
            peak, chosen = step_peak(checked.estimate) / 2**30, checked.spec
            plan = f"{chosen.model.quantization}, microbatch {chosen.microbatch_size}, {chosen.gradient_checkpointing}"
            print(f"{family} on {device}: {plan}: {peak:.1f} GiB; {first:.1f} s, then {again * 1000:.0f} ms")
    spec.method, spec.model.quantization = "full", "int8-quanto"
    times = [seconds_to_refuse(client, spec) * 1000 for _ in range(50)]
    print(f"a refusal by rule: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms")


def print_least_memory(client, work):
    for family in models.FAMILIES:
        spec = full_size_spec(family, work, *LEANEST, "model.text_quantization=nf4-bnb")
        estimate = client.check(spec, assume_device="a100-80g").estimate
        parts = (step_peak(estimate), estimate.validation_peak_bytes, estimate.text_encoders_bytes)
        step, validation, text = (f"{size / 2**30:.1f}" for size in parts)
        print(f"{family}: {peak_of(estimate) / 2**30:.1f} GiB (step {step}, validation {validation}, text {text})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--least-memory", action="store_true")
    measure = print_least_memory if parser.parse_args().least_memory else print_times
    with (
        tempfile.TemporaryDirectory() as work,
        private_daemon(Path(work, "state")) as address,
        Client(address) as client,
    ):
        write_images(Path(work, "images"))
        client.capabilities()
        measure(client, Path(work))


if __name__ == "__main__":
    main()
