"""All that should be tried on a GPU, in one command that needs no network and does not stop at a failure.

    python -m benchmarks.gpu [correct | memory | speed | paths] [--output FOLDER] [--device cpu] [--only WORD ...]

Each stage ends with a table, and writes STAGE.json and STAGE.log to the folder. With no stage, it runs all four.
It tests this source tree, installed or not. On a CPU, it takes small models in place of the full-size ones.
"""

import argparse
import math
import os
import sys
from pathlib import Path

from benchmarks.gpu.runner import NoDeviceError, run_stage, table

STAGES = ("correct", "memory", "speed", "paths")
MINUTES_ON_A_GPU = 7
ROOT = Path(__file__).parents[2]


def use_this_source_tree():
    """In the workers and daemons that are started from here on."""
    folders = [str(ROOT / name) for name in ("proto", "client", "server", "trainer", "")]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # Of killed workers, after the last table.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", nargs="?", choices=STAGES)
    parser.add_argument("--output", type=Path, default=Path("gpu-figures"), metavar="FOLDER")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the cases whose names hold one")
    parser.add_argument("--minutes", type=float, help=f"for each stage; {MINUTES_ON_A_GPU} on a GPU")
    options = parser.parse_args()
    use_this_source_tree()
    options.output.mkdir(parents=True, exist_ok=True)
    minutes = options.minutes or (MINUTES_ON_A_GPU if options.device == "cuda" else math.inf)
    try:
        reports = [
            run_stage(stage, options.device, options.only, 60 * minutes, options.output)
            for stage in ([options.stage] if options.stage else STAGES)
        ]
    except NoDeviceError as error:
        parser.error(f"{error} To try the benchmark without one, add --device cpu.")
    print("", *map(table, reports), sep="\n")
    outcomes = {case["outcome"] for report in reports for case in report["cases"]}
    return 0 if outcomes and outcomes <= {"ok", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
