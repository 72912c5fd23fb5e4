"""A LoRA step in tunerd beside other ways to take it, and how long the daemon keeps a run waiting.

    python -m benchmarks.speed [--device cuda] [--cases tiny sd3 flux sdxl] [--rounds 5] [--library]
                               [--set compile=always gradient_checkpointing=4 ...]

The sides take turns, each in a new process, and a ratio is taken within a round. With --library, tunerd runs without
its daemon.
"""

import argparse
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.speed import cases, ours, peers
from benchmarks.speed.comparison import in_new_process, show
from tests.support.daemon import Daemon


def compare(case, tunerd, rounds):
    sides = {
        "tunerd": tunerd,
        **{each.__name__: partial(in_new_process, each) for each in (peers.bare, peers.ordinary)},
    }
    results = [{name: measure(case) for name, measure in sides.items()} for _ in range(rounds)]
    arithmetic = in_new_process(peers.arithmetic_seconds, case)
    show("bare loop, a step", [each["bare"].seconds * 1000 for each in results], " ms")
    for name in ("tunerd", "ordinary"):
        show(f"{name} / bare loop", [each[name].seconds / each["bare"].seconds for each in results])
    show("arithmetic / bare loop", [arithmetic / each["bare"].seconds for each in results])
    show("peak memory, tunerd / bare loop", [each["tunerd"].memory / each["bare"].memory for each in results])
    show("waiting for data", [100 * each["tunerd"].data_share for each in results], " %")
    show("stalled by a checkpoint", [each["tunerd"].checkpoint_seconds * 1000 for each in results], " ms")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda"))
    parser.add_argument("--cases", nargs="+", default=cases.NAMES, choices=cases.NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--library", action="store_true")
    parser.add_argument("--set", nargs="+", default=(), metavar="KEY=VALUE", help="top-level keys of tunerd's spec")
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
            case = replace(in_new_process(cases.build, name, options.device, Path(work)), changes=options.set)
            print(
                f"{name}: {case.parameters / 1e6:,.1f}M parameters on {options.device}; medians and ranges", flush=True
            )
            if options.library:
                compare(case, partial(in_new_process, ours.as_library), options.rounds)
                continue
            daemon = stack.enter_context(closing(Daemon(Path(work))))
            compare(case, partial(ours.through_daemon, daemon), options.rounds)
            if name == "tiny":
                waits = [ours.waits(daemon, case) for _ in range(options.rounds)]
                for wait in waits[0]:
                    show(wait, [each[wait] * 1000 for each in waits], " ms")


if __name__ == "__main__":
    main()
