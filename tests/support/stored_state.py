"""Makes a small state folder for the tests of every later release to open.

    python -m tests.support.stored_state tests/stored/format-N.tar.xz

Run it once for each new format, and never replace the archive of a released one.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import diffusers
import torch

from tests.support import models
from tests.support.daemon import Daemon
from tests.support.data import write_images

# Stored paths are absolute. On Linux, this one is wherever the daemon was started.
HERE = "/proc/self/cwd"


def smallest_model():
    pipeline = models.sd3()
    small = {"num_layers": 1, "num_attention_heads": 1, "caption_projection_dim": 16, "dual_attention_layers": ()}
    pipeline.transformer = diffusers.SD3Transformer2DModel.from_config(pipeline.transformer.config, **small)
    return pipeline.to(torch.bfloat16)


def fill(daemon):
    spec = {
        "model": {"path": f"{HERE}/model", "max_text_tokens": models.TEXT_TOKENS},
        "lora": {"rank": 2},
        "device": "cpu",
        "steps": 8,
        "batch_size": 2,
        "optimizer": {"learning_rate": 1e-2},
        "datasets": [{"path": f"{HERE}/first", "resolution": 32}],
        "validation": {"prompts": "a fox", "inference_steps": 2},
        "checkpoint": {"every": 4},
    }
    for run_id in ("finished", "paused"):
        run = daemon.client.start(spec, id=run_id, paused=True)
        run.swap([{"path": f"{HERE}/second"}], at_step=5).wait(applied=False)
        run.update({"optimizer.learning_rate": 3e-2}, at_step=6).wait(applied=False)
        if run_id == "finished":
            run.resume()
            run.wait()
    origin = daemon.client.start(spec, id="halfway", origin=("finished", 4), paused=True)
    origin.swap([{"path": f"{HERE}/second"}], at_step=5).wait(applied=False)
    origin.update({"optimizer.learning_rate": 3e-2}, at_step=6).wait(applied=False)
    return {run.id: run.last_sequence for run in daemon.client.list()}


def anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main(archive):
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        torch.manual_seed(0)
        smallest_model().save_pretrained(folder / "model")
        for seed, name in enumerate(("first", "second")):
            write_images(folder / name, [(32, 32), (48, 32), (32, 32)], seed)
        daemon = Daemon(folder)
        (folder / "events.json").write_text(json.dumps(fill(daemon)))
        daemon.close()
        for kind in ("compiled", "digests", "probes", "dry-runs"):
            shutil.rmtree(daemon.state / "cache" / kind, ignore_errors=True)
        with tarfile.open(archive, "w:xz") as tar:
            for name in ("model", "first", "second", "state", "events.json"):
                tar.add(folder / name, name, filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
