"""The wall time of a two-step `tunerd train` on a tiny SD3, which is nearly all start-up.

    python -m benchmarks.start [--script train_dreambooth_lora_sd3.py] [--rounds 5]

With the path of that example script of diffusers, which needs torchvision, the two take turns on the same job.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.speed.comparison import show
from tests.support import models
from tests.support.data import write_images

CAPTION, SIDE, STEPS = "a red fox", 32, 2


def seconds_of(*arguments):
    started = time.perf_counter()
    finished = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return time.perf_counter() - started


def tunerd(work, output):
    spec = {
        "model": {"path": "model", "max_text_tokens": models.TEXT_TOKENS},
        "datasets": [{"path": "images", "caption": CAPTION, "resolution": f"{SIDE}x{SIDE}"}],
        "steps": STEPS,
    }
    (work / "spec.json").write_text(json.dumps(spec))
    return seconds_of("-m", "tunerd", "train", work / "spec.json", "--output", output)


def example_script(script, work, output):
    flags = {
        "pretrained_model_name_or_path": work / "model",
        "instance_data_dir": work / "images",
        "instance_prompt": CAPTION,
        "resolution": SIDE,
        "max_sequence_length": models.TEXT_TOKENS,
        "max_train_steps": STEPS,
        "train_batch_size": 1,
        "rank": 16,
        "output_dir": output,
    }
    return seconds_of(script, *(f"--{name}={value}" for name, value in flags.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--script", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as work:
        work = Path(work)
        models.sd3(clip_tokens=77).save_pretrained(work / "model")  # The script takes no other length.
        for caption in write_images(work / "images", [(SIDE, SIDE)] * 4).glob("*.txt"):
            caption.unlink()  # The script opens every file as an image.
        for turn in range(options.rounds):
            ours.append(tunerd(work, work / f"ours-{turn}"))
            if options.script:
                theirs.append(example_script(options.script, work, work / f"theirs-{turn}"))
    print(f"torch {torch.__version__}; medians and ranges")
    show("tunerd train", ours, " s")
    if theirs:
        show("the example script", theirs, " s")
        show("tunerd / the example script", [first / second for first, second in zip(ours, theirs, strict=True)])


if __name__ == "__main__":
    main()
