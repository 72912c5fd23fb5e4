"""One round of `make bench`: a LoRA step through the daemon, beside a bare diffusers and PEFT loop."""

from contextlib import closing
from functools import partial

from benchmarks.speed import cases as speed_cases
from benchmarks.speed import ours, peers
from benchmarks.speed.comparison import in_new_process
from tests.support.daemon import Daemon


def cases(device, folder):
    return {family: partial(compare, family, device, folder) for family in ("sdxl", "flux")}


def compare(family, device, folder):
    case = in_new_process(speed_cases.build, family, device, folder)
    with closing(Daemon(folder)) as daemon:
        tunerd = ours.through_daemon(daemon, case)
    bare = in_new_process(peers.bare, case)
    return {
        "million weights": round(case.parameters / 1e6),
        "tunerd's ms": round(1000 * tunerd.seconds),
        "bare loop's ms": round(1000 * bare.seconds),
        "time ratio": round(tunerd.seconds / bare.seconds, 2),
        "memory ratio": round(tunerd.memory / bare.memory, 2),
    }
