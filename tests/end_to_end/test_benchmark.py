import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_speed_benchmark_runs_through_the_library_alone():
    command = [sys.executable, "-m", "benchmarks.speed", "--library", "--cases=tiny", "--rounds=1", "--set", "seed=1"]
    root = Path(__file__).parents[2]

    printed = subprocess.check_output(command, cwd=root, env=os.environ | {"PYTHONPATH": "proto:trainer"}, text=True)

    assert float(re.search(r"  tunerd / bare loop +(\S+)", printed)[1]) > 0
