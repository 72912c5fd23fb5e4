"""A LoRA step through the daemon, beside a bare diffusers and PEFT loop. One after the other, since both do not fit."""

import statistics
from contextlib import closing
from functools import partial

from benchmarks.speed import cases as speed_cases
from benchmarks.speed.comparison import in_new_process
from benchmarks.speed.ours import DaemonRun
from benchmarks.speed.peers import BareLoop

TURNS = 5


def cases(device, folder):
    return {family: partial(compare, family, device, folder) for family in ("sdxl", "flux")}


def compare(family, device, folder):
    case = in_new_process(
        speed_cases.build_full_size if device == "cuda" else speed_cases.build, family, device, folder
    )
    (tunerd, our_memory), (bare, their_memory) = (seconds_and_memory(kind(case)) for kind in (DaemonRun, BareLoop))
    return {
        "million weights": round(case.parameters / 1e6),
        "tunerd's ms": round(1000 * tunerd),
        "bare loop's ms": round(1000 * bare),
        "time ratio": round(tunerd / bare, 2),
        "memory ratio": round(our_memory / their_memory, 2),
    }


def seconds_and_memory(side):
    with closing(side):
        return statistics.median([side.turn() for _ in range(1 + TURNS)][1:]), side.memory
