"""A short set for `make test-versions`, which runs it on the oldest and the newest torch that tunerd takes."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.daemon import events_of
from tunerd_proto.version import VERSION
from tunerd_trainer.core.choices import QUANTIZATIONS

ROOT = Path(__file__).parents[2]


def losses(run):
    return [event.step_done.loss for event in events_of(run, "step_done")]


def test_a_run_is_a_fork_of_the_zygote_and_resumes_on_the_same_bits(daemon, make_spec):
    spec = make_spec("steps=60", "validation.prompts=a fox", "precision=bf16", "gradient_checkpointing=always")
    run = daemon.client.start(spec)
    run.wait(step=2)
    (worker,) = daemon.jobs("train")
    assert "--job" not in worker.cmdline() or sys.platform == "darwin"

    assert run.pause().step < 60
    run.resume()

    assert daemon.weights(run) == daemon.weights(daemon.client.start(spec))


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        *((f"model.quantization={name}", 0.05) for name in QUANTIZATIONS),
        ("compile=always", 1e-4),
        ("optimizer.name=adamw8bit-torchao", 0.01),
        ("processes=2", 1e-4),
    ],
)
def test_a_setting_trains_nearly_as_the_plain_run_does(settings, tolerance, daemon, make_spec):
    plain, run = (daemon.client.start(make_spec("batch_size=1", "lora.rank=64", *more)) for more in ([], [settings]))

    assert run.wait().attempt == 1
    assert losses(run) == pytest.approx(losses(plain), rel=tolerance)
    assert losses(run) != losses(plain) or not settings.startswith(("model", "optimizer"))
    assert any(event.progress.phase == "compile" for event in run.watch()) == settings.startswith("compile")


@pytest.mark.slow
def test_it_trains_from_a_source_tree_with_no_metadata_and_no_optional_library(spec_file, images, tmp_path):
    (libraries := tmp_path / "libraries").mkdir()
    left_out = ("tunerd", "pillow_heif", "skimage", "scikit", "scipy", "bitsandbytes")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in path.name for name in left_out):
            (libraries / path.name).symlink_to(path)
    folders = [*(ROOT / name for name in ("proto", "client", "server", "trainer")), libraries]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)

    def tunerd(*arguments):
        command = [tmp_path / "empty" / "bin" / "python", "-m", "tunerd", *arguments]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    trained = tunerd("train", spec_file, "--output", "out")

    assert trained.returncode == 0, trained.stderr
    assert load_file(tmp_path / "out" / "pytorch_lora_weights.safetensors")
    assert tunerd("--version").stdout == f"tunerd, version {VERSION}\n"
    assert "Install tunerd[server,demo]" in tunerd("demo", "--pretrained").stderr
    (shutil.copytree(images, tmp_path / "phone") / "000.png").rename(tmp_path / "phone" / "000.HEIC")
    refused = tunerd("train", spec_file, "--output", "other", "--set", "datasets[0].path=phone")
    assert (refused.returncode, "000.HEIC is a HEIC image" in refused.stderr) == (2, True)
    assert "tunerd[server,heic]" in refused.stderr
