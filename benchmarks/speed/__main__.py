"""A LoRA step in tunerd beside other ways to take it, and how long the daemon keeps a run waiting.

    python -m benchmarks.speed [--device cuda] [--cases tiny sd3 flux chroma sdxl] [--max-rounds 40]
                               [--only WORD ...] [--set KEY=VALUE ...]

All sides of a case are loaded at once and take turns, and a ratio is taken within a round. A pair takes turns until its
median's 95% confidence interval is narrower than 3% of it, or for `--max-rounds`.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from benchmarks.speed import cases, ours
from benchmarks.speed.comparison import in_new_process, ratios, show, take_turns
from benchmarks.speed.peers import BareLoop
from tests.support.daemon import Daemon

PEERS = {
    "bare": BareLoop,
    "bare, compiled": partial(BareLoop, compiled=True),
    "torchao's int8, compiled": partial(BareLoop, compiled=True, int8=True),
}
# Any other side is a run of tunerd, and its name says with which quantization and whether it is compiled.
EAGER, COMPILED, INT8 = "tunerd", "tunerd, compiled", "tunerd, int8-w8a8, compiled"
AT_REAL_WIDTH = [
    *((side, "bare") for side in (EAGER, COMPILED, INT8)),
    (INT8, "bare, compiled"),
    *((f"tunerd, {name}, compiled", COMPILED) for name in ("int8-quanto", "nf4-bnb")),
]
PAIRS = {
    "tiny": [(EAGER, "bare")],
    "sd3": [*AT_REAL_WIDTH, (INT8, "torchao's int8, compiled")],
    "flux": AT_REAL_WIDTH,
    "chroma": [(EAGER, "bare")],  # The bare loop pads each caption to 512 tokens, as the stock pipeline does.
    "sdxl": [(EAGER, "bare")],
}


def start(name, case, overrides):
    if name in PEERS:
        return PEERS[name](case)
    words = name.split(", ")[1:]
    settings = ("compile=always" if word == "compiled" else f"model.quantization={word}" for word in words)
    return ours.DaemonRun(case, *settings, *overrides)


def compare(case, pairs, options):
    names = dict.fromkeys(name for pair in pairs for name in reversed(pair))
    with ExitStack() as stack:
        with ThreadPoolExecutor(2) as pool:  # Compiling mostly takes one core.
            started = pool.map(lambda name: stack.enter_context(closing(start(name, case, options.set))), names)
            sides = dict(zip(names, started, strict=True))
        seconds = take_turns(sides, pairs, options.max_rounds)
    for name, side in sides.items():
        predicted = "" if name in PEERS else f", {1000 * side.predicted:.0f} ms predicted"
        print(f"  {name}: {1000 * statistics.median(seconds[name]):.1f} ms a step{predicted}")
    for pair in pairs:
        show(" / ".join(pair), ratios(seconds, *pair))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda"))
    parser.add_argument("--cases", nargs="+", default=list(PAIRS), choices=PAIRS)
    parser.add_argument("--max-rounds", type=int, default=40)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the ratios whose names contain one")
    parser.add_argument("--set", nargs="+", default=(), metavar="KEY=VALUE", help="overrides for tunerd's specs")
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory() as work:
            case = in_new_process(cases.build, name, options.device, Path(work))
            print(f"{name}: {case.parameters / 1e6:,.1f}M parameters on {options.device}", flush=True)
            compare(case, [pair for pair in PAIRS[name] if any(map(" / ".join(pair).count, options.only))], options)
            if name == "tiny":
                with closing(Daemon(Path(work))) as daemon:
                    waits = [ours.waits(daemon, case) for _ in range(min(7, options.max_rounds))][-5:]
                for wait in waits[0]:
                    show(wait, [each[wait] * 1000 for each in waits], " ms")


if __name__ == "__main__":
    main()
